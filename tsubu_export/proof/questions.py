"""The kinds of question that a reading answers, each with its possible answers."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, combinations, pairwise, permutations, product

import torch

from tsubu_export.release.reading import Layout, Reading

type Answer = tuple[int, ...]
"""A permutation. The plain reading's is the identity."""
type Axis = tuple[str, int | tuple[str, ...]]
"""A name with a length, or with the names of parts that could come in any order."""


@dataclass(frozen=True, eq=False)
class Question(ABC):
    topic: str
    stated: bool = field(default=False, kw_only=True)
    """Whether the card gives the answer. It says that all blocks are alike, for one."""

    @property
    @abstractmethod
    def plain(self) -> Answer: ...

    @abstractmethod
    def rivals(self, answer: Answer) -> Iterable[Answer]:
        """The answers to try next."""

    @abstractmethod
    def apply(self, reading: Reading, answer: Answer) -> Reading: ...

    @abstractmethod
    def describe(self, answer: Answer) -> str: ...

    def changes(self, answer: Answer) -> int:
        """How many separate things the answer claims."""
        return 1


@dataclass(frozen=True, eq=False)
class Places(Question):
    """Which of some stored things fills each of several places. A place is a list of roles."""

    places: Mapping[str, Sequence[str]]
    runs: Sequence[int] = ()
    """For blocks: the lengths of their lists, which can be reversed or trade places as wholes."""

    @property
    def plain(self) -> Answer:
        return tuple(range(len(self.places)))

    def rivals(self, answer: Answer) -> Iterator[Answer]:
        if len(answer) <= 4:
            yield from permutations(self.plain)
            return
        yield from (self.plain, answer[::-1])
        for first, second in pairwise(self.plain) if self.runs else combinations(self.plain, 2):
            traded = {first: answer[second], second: answer[first]}
            yield tuple(traded.get(place, held) for place, held in enumerate(answer))
        if lists := [answer[start:end] for start, end in pairwise([0, *accumulate(self.runs)])]:
            for order in chain(permutations(lists), product(*((run, run[::-1]) for run in lists))):
                yield tuple(chain(*order))

    def apply(self, reading: Reading, answer: Answer) -> Reading:
        names, places = dict(reading.names), list(self.places.values())
        for place, held in zip(places, answer, strict=True):
            names |= {role: reading.names[source] for role, source in zip(place, places[held], strict=True)}
        return replace(reading, names=names)

    def describe(self, answer: Answer) -> str:
        names = list(self.places)
        moved = [f"{names[place]} is stored as {names[held]}" for place, held in enumerate(answer) if place != held]
        return f"{self.topic}: {', '.join(moved)}"


@dataclass(frozen=True, eq=False)
class Rows(Question):
    """How one axis of some tensors is laid out."""

    roles: tuple[str, ...]
    axes: Sequence[Axis]
    """The card's, outermost first."""
    nestings: Sequence[str] = ()
    """The other orders in which those could be nested."""
    axis: int = 0
    repeats: int = 1
    """So many runs of `axes` follow each other."""
    untouched: int = 0
    """Entries after those runs."""

    @cached_property
    def _answers(self) -> dict[Answer, tuple[str, int]]:
        """Each with its description, and its number of changes."""
        sizes = {name: size if isinstance(size, int) else len(size) for name, size in self.axes}
        parts = {name: size for name, size in self.axes if isinstance(size, tuple)}
        length, answers = math.prod(sizes.values()), dict[Answer, tuple[str, int]]()
        nestings = [list(sizes), *(nesting.split() for nesting in self.nestings)]
        for nesting, orders in product(nestings, product(*map(permutations, parts.values()))):
            index = torch.arange(length).view([sizes[name] for name in nesting])
            labels = list(nesting)
            for name, order in zip(parts, orders, strict=True):
                index = index.index_select(nesting.index(name), torch.tensor([*map(order.index, parts[name])]))
                labels[nesting.index(name)] = "/".join(order)
            index = index.permute([*map(nesting.index, sizes)]).flatten()
            runs = [index + length * run for run in range(self.repeats)]
            whole = torch.cat([*runs, torch.arange(self.untouched) + length * self.repeats])
            changes = sum(map(operator.ne, (nesting, *orders), (nestings[0], *parts.values())))
            answers.setdefault(tuple(whole.tolist()), (f"{self.topic} are stored as [{', '.join(labels)}]", changes))
        return answers

    @property
    def plain(self) -> Answer:
        return next(iter(self._answers))

    def rivals(self, answer: Answer) -> Iterator[Answer]:
        return iter(self._answers)

    def apply(self, reading: Reading, answer: Answer) -> Reading:
        return replace(reading, layouts=(*reading.layouts, Layout(self.roles, self.axis, answer)))

    def changes(self, answer: Answer) -> int:
        """Another nesting is one, and so is another order of one axis's parts."""
        return self._answers[answer][1]

    def describe(self, answer: Answer) -> str:
        return self._answers[answer][0]


@dataclass(frozen=True, eq=False)
class Orientation(Question):
    """Whether some square matrices are stored transposed."""

    roles: tuple[str, ...]

    @property
    def plain(self) -> Answer:
        return 0, 1

    def rivals(self, answer: Answer) -> Iterator[Answer]:
        return permutations(self.plain)

    def apply(self, reading: Reading, answer: Answer) -> Reading:
        return replace(reading, transposed=reading.transposed + self.roles)

    def describe(self, answer: Answer) -> str:
        return f"{self.topic} is stored transposed"
