"""What a change to a model does to its errors, compared row by row on the same pictures and noise.

Training leaves the error at right angles to every change that the network could make. So a change to a sound model
raises the loss by the square of how far the prediction moves: a ratio of 1. A change between two equally wrong models
has a ratio of 0, and one that mends a fault has -1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tsubu_export.proof.rows import Row

type Measure = Callable[[Sequence[Row]], Tensor]
"""Gives the errors, as [rows, values]."""
_TINY = 1e-12


@dataclass(frozen=True)
class Effect:
    move: float
    rise: float
    """Both as shares of the loss."""
    doubt: float
    """The standard error of `ratio`."""

    @property
    def ratio(self) -> float:
        return self.rise / max(self.move, _TINY)

    def is_surely_below(self, ratio: float, standard_errors: float) -> bool:
        return self.ratio + standard_errors * self.doubt < ratio


class Comparison:
    """It can be carried on over more rows."""

    def __init__(self, rows: Sequence[Row], before: Measure, after: Measure) -> None:
        self._rows, self._before, self._after = rows, before, after
        self._moves, self._rises = torch.empty(0), torch.empty(0)

    def effect(self, count: int) -> Effect:
        """Over the first `count` rows, or as many as there are."""
        if more := self._rows[len(self._moves) : count]:
            before, after = self._before(more), self._after(more)
            loss = before.square().mean(1).clamp(min=_TINY)
            self._moves = torch.cat([self._moves, (after - before).square().mean(1) / loss])
            self._rises = torch.cat([self._rises, after.square().mean(1) / loss - 1])
        moves, rises = self._moves[:count], self._rises[:count]
        move, rise = max(float(moves.mean()), _TINY), float(rises.mean())
        # The rows of one picture share its quirks, so the pictures are the independent samples.
        pictures, owners = torch.tensor([row.picture for row in self._rows[:count]]).unique(return_inverse=True)
        if len(pictures) == 1:
            return Effect(move, rise, math.inf)
        residuals = torch.zeros(len(pictures)).index_add(0, owners, rises - rise / move * moves)
        return Effect(move, rise, float(residuals.std()) * math.sqrt(len(pictures)) / (len(moves) * move))


def remembered(measure: Measure) -> Measure:
    """Evaluates no row twice."""
    known: dict[Row, Tensor] = {}

    def recall(rows: Sequence[Row]) -> Tensor:
        if new := [row for row in rows if row not in known]:
            known.update(zip(new, measure(new), strict=True))
        return torch.stack([known[row] for row in rows])

    return recall
