"""Decides between readings whose losses differ by less than the search's margins, by a paired test on many rows.

Only a small model affords the pictures for it.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tsubu_export.proof.effect import Comparison, remembered
from tsubu_export.proof.examination import Examination
from tsubu_export.proof.rows import Pictures, Row
from tsubu_export.proof.search import Departures, Search

_LATE_TIMES = (0.5, 0.7, 0.4, 0.8, 0.6)
"""Earlier, the loss rests on a few guesses at the layout, and varies too much to show a small gain."""
_ROUNDS = ((20, 8, -0.5), (72, 4, 1.0), (216, 2, 2.5), (540, 1, 4.0))
"""The number of rows, how many rivals go on, and by how many standard errors those have to be ahead."""
_MOST_RIVALS = 32
_MOST_RATIO = -0.25
"""A mended fault has -1. A rival that only gains by chance moves the prediction much further than it gains."""
_MOST_DEPARTURES = 3


def settle(search: Search, examination: Examination, pictures: Pictures, start: Departures) -> Departures:
    held = start
    for _ in range(_MOST_DEPARTURES):
        winner = _winner(search, examination, pictures, held, search.near_ties(held, since=start)[:_MOST_RIVALS])
        if winner is None:
            break
        held = winner
    return held


def _winner(
    search: Search, examination: Examination, pictures: Pictures, held: Departures, rivals: list[Departures]
) -> Departures | None:
    def errors(departures: Departures, rows: Sequence[Row]) -> Tensor:
        examination.load(search.reading(departures))
        return examination.errors(pictures, rows)

    rows, before = pictures.rows(_ROUNDS[-1][0], _LATE_TIMES), remembered(partial(errors, held))
    comparisons = {rival: Comparison(rows, before, partial(errors, rival)) for rival in rivals}
    for count, places, standard_errors in _ROUNDS:
        effects = {rival: comparisons[rival].effect(count) for rival in rivals}
        ahead = [rival for rival in rivals if effects[rival].is_surely_below(0, standard_errors)]
        rivals = sorted(ahead, key=lambda rival: effects[rival].rise)[:places]
    return rivals[0] if rivals and effects[rivals[0]].ratio < _MOST_RATIO else None
