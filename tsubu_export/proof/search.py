"""Looks for the reading with the lowest loss. Each answer that departs from the plain one has to earn its place."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tsubu_export.proof import rivals
from tsubu_export.proof.examination import Examination
from tsubu_export.proof.questions import Answer, Question, Rows
from tsubu_export.proof.rows import TIMES, Pictures
from tsubu_export.release import Release
from tsubu_export.release.reading import Reading

MARGIN = -math.log(0.97)
"""Where nothing speaks against a rival, it is clearly better when it lowers the losses' geometric mean by 3%."""
WIDE_MARGIN = -math.log(0.9)
"""Where the card or the names do. An arbitrary shift in the conditioning can gain a few percent by chance."""
_CONVINCING = -math.log(0.75)
"""What a large model has to gain by contradicting the card. Its few rows can't tell less from a hidden fault."""
MOST_LOSS, MOST_LOSS_AFTER_A_SEARCH, MOST_LOSS_AT_ONE_TIME = 0.7, 0.55, 1.15
"""As shares of the loss with no network."""
ROWS = 3 * len(TIMES)
PATIENCE = 2e13
"""The rows times tokens times parameters after which a search that has found nothing gives up: 900 rows of Small."""
_MOST_FRUITLESS_DEPARTURES = 3
_FRESH_STARTS = 5

type Departures = frozenset[tuple[Question, Answer]]
"""The answers that are not the plain reading's."""
PLAIN: Departures = frozenset()


def score(losses: Tensor) -> float:
    """Logarithms, so that the times with a small loss count as much as the others."""
    return float(losses.log().mean())


def _is_unstated_layout(question: Question) -> bool:
    return isinstance(question, Rows) and not question.stated


class Search:
    def __init__(self, release: Release, examination: Examination, pictures: Pictures) -> None:
        self._release, self._examination, self._pictures = release, examination, pictures
        self.rows = pictures.rows(ROWS)
        self.unaided = examination.losses_with_no_network(pictures, self.rows)
        """The losses with no network."""
        self._general = rivals.for_the_model(release.spec)
        # A small model leaves time to question each block on its own.
        self._questions = self._general + (rivals.for_single_blocks(release.spec) if examination.is_small else [])
        self._losses: dict[Departures, Tensor] = {}

    @property
    def tried(self) -> int:
        return len(self._losses)

    def best(self) -> Departures:
        start = self._descend(PLAIN, self._general, lambda rival: not self._against_the_names(rival))
        # The card says nothing on the fused rows, so they are the likeliest to differ. They are few, too.
        mended = self._descend(start, [question for question in self._general if _is_unstated_layout(question)])
        best = self._descend(mended if self._denoises(mended, MOST_LOSS_AFTER_A_SEARCH) else start, self._questions)
        # Of two faults, mending one may gain less than a change that only quietens the network.
        for rival in self._ranked(self._rivals(start, self._general), self._pictures.glance)[:_FRESH_STARTS]:
            if not self.works(best):
                best = min(best, self._descend(rival, self._general), key=self._cost)
        return best

    def works(self, held: Departures) -> bool:
        """Whether it denoises and, if it departs from the plain reading, does so for the right reason.

        Some changes quieten any misread network, and so lower its loss. Such a reading leaves other changes
        with something to gain. Under the true one, none has anything left.
        """
        if not self._denoises(held, MOST_LOSS_AFTER_A_SEARCH if held else MOST_LOSS):
            return False
        if not self._examination.is_small and any(gain < _CONVINCING for gain in self._gains_against_the_card(held)):
            return False
        return not self._against_the_names(held) or not self._better(
            held, self._rivals(held, self._general), lambda _: 0.0, 1.5 * MARGIN
        )

    def near_ties(self, held: Departures, since: Departures) -> list[Departures]:
        """The rivals that a glance doesn't rule out, the most promising first.

        `since` differs from `held` by near ties only, so the questions that were clear there need no second glance.
        """

        def near(reading: Departures, questions: Sequence[Question]) -> list[Departures]:
            scores = {each: score(self.losses(each, glance)) for each in self._rivals(reading, questions)}
            limit = score(self.losses(reading, glance)) + MARGIN
            return sorted((each for each in scores if scores[each] < limit), key=scores.__getitem__)

        glance = self._pictures.glance
        return near(held, [question for question in self._questions if near(since, [question])])

    def reading(self, departures: Departures) -> Reading:
        reading = self._release.reading
        for question, answer in self._in_order(departures):
            reading = question.apply(reading, answer)
        return reading

    def describe(self, departures: Departures) -> list[str]:
        return [question.describe(answer) for question, answer in self._in_order(departures)]

    def undone(self, held: Departures) -> dict[str, Reading]:
        """For each departure's description, the reading without it."""
        return {self.describe(frozenset([each]))[0]: self.reading(held - {each}) for each in self._in_order(held)}

    def losses(self, departures: Departures, count: int = ROWS) -> Tensor:
        """Of the first `count` rows."""
        known = self._losses.get(departures, torch.empty(0))
        if len(known) < count:
            more = self._examination.losses(self.reading(departures), self._pictures, self.rows[len(known) : count])
            known = self._losses[departures] = torch.cat([known, more])
        return known[:count]

    def _descend(
        self, held: Departures, questions: Sequence[Question], allowed: Callable[[Departures], bool] = lambda _: True
    ) -> Departures:
        """Takes the best rival until none is better."""
        while not self._is_hopeless(held):
            better = self._better(held, filter(allowed, self._rivals(held, questions)), self._price)
            if not better:
                break
            held = better[0]
        return held

    def _better(
        self, held: Departures, rivals: Iterable[Departures], price: Callable[[Departures], float], by: float = 0.0
    ) -> list[Departures]:
        """The best rival, if it beats `held`. Most are hopeless, which a glance shows, so it goes in rounds."""
        contenders = list(rivals)
        for count, places, doubt in ((self._pictures.glance, 8, 0.7), (5, 3, 0.3), (ROWS, 1, 0)):
            costs = {each: score(self.losses(each, count)) + (1 - doubt) * price(each) for each in [held, *contenders]}
            ahead = [each for each in contenders if costs[each] < costs[held] - by + doubt * MARGIN / 2]
            contenders = sorted(ahead, key=costs.__getitem__)[:places]
        return contenders

    def _gains_against_the_card(self, held: Departures) -> list[float]:
        others = [held - {(question, answer)} for question, answer in held if question.stated]
        return [score(self.losses(other)) - score(self.losses(held)) for other in others]

    def _is_hopeless(self, held: Departures) -> bool:
        work = sum(map(len, self._losses.values())) * self._pictures.tokens * self._examination.parameters
        spent = work > PATIENCE or len(self._against_the_names(held)) > _MOST_FRUITLESS_DEPARTURES
        return spent and not self._denoises(held, MOST_LOSS)

    def _denoises(self, held: Departures, most: float) -> bool:
        found, unaided = (losses.view(-1, len(TIMES)).mean(0) for losses in (self.losses(held), self.unaided))
        return bool(found.mean() <= most * unaided.mean() and (found <= MOST_LOSS_AT_ONE_TIME * unaided).all())

    def _rivals(self, held: Departures, questions: Sequence[Question]) -> list[Departures]:
        """Each differs from `held` in one answer."""
        found = []
        for question in questions:
            current = dict(held).get(question, question.plain)
            others = held - {(question, current)}
            for answer in dict.fromkeys(question.rivals(current)):
                if answer != current:
                    found.append(others if answer == question.plain else others | {(question, answer)})
        return found

    def _ranked(self, contenders: Iterable[Departures], count: int) -> list[Departures]:
        return sorted(contenders, key=lambda departures: self._cost(departures, count))

    def _cost(self, departures: Departures, count: int = ROWS) -> float:
        return score(self.losses(departures, count)) + self._price(departures)

    def _price(self, departures: Departures) -> float:
        """A layout that the DiT and the adapter share is paid for once. The adapter alone may not earn a margin."""
        layouts, others = {}, 0.0
        for question, answer in self._against_the_names(departures):
            if _is_unstated_layout(question):
                layouts[answer] = MARGIN * question.changes(answer)
            else:
                others += WIDE_MARGIN + MARGIN * (question.changes(answer) - 1)
        return sum(layouts.values()) + others

    def _against_the_names(self, departures: Departures) -> list[tuple[Question, Answer]]:
        return [departure for departure in departures if not self._is_open(*departure)]

    def _is_open(self, question: Question, answer: Answer) -> bool:
        """Whether the names allow this answer as well as the plain one."""
        plain, open_roles = self._release.reading, self._release.binding.open_roles
        if question.stated or not open_roles:
            return False
        names = question.apply(plain, answer).names
        moved = [role for role in open_roles if names[role] != plain.names[role]]
        return bool(moved) and all(names[role] in open_roles[role] for role in moved)

    def _in_order(self, departures: Departures) -> list[tuple[Question, Answer]]:
        return sorted(departures, key=lambda departure: self._questions.index(departure[0]))
