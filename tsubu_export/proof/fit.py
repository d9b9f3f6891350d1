"""Finds a part of the DiT that doesn't fit the rest, with no idea of what a right loss would be.

Training leaves the error at right angles to every change that the network could make. So disturbing a sound part raises
the loss by the square of how far the prediction moves, on unfamiliar pictures too. A part that is already scrambled
moves the prediction just as well, but the loss doesn't follow.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tsubu_export.proof.examination import ROWS, TIMES, Examination, Pictures
from tsubu_export.release.reading import Layout, Reading


@dataclass(frozen=True)
class Standard:
    least_ratios: dict[float, float]
    """For a part that moves the prediction by at least that share of the loss. One that moves it less isn't judged."""
    suspects: int
    """How many parts get more than a glance."""


SMALL_MODELS = Standard({0.05: 0.25, 0.2: 0.5}, 24)
LARGE_MODELS = Standard({0.6: 0.25}, 3)
"""Wider, as no trained model of that size has been measured."""


@dataclass(frozen=True)
class Disturbance:
    part: str
    branches: tuple[str, ...] = ()
    """To leave out."""
    matrices: tuple[str, ...] = ()
    """Whose rows to shuffle."""


@dataclass(frozen=True)
class Fit:
    disturbance: Disturbance
    move: float
    rise: float
    """Both as shares of the loss."""
    standard: Standard

    @property
    def ratio(self) -> float:
        """About 1 for a sound part."""
        return self.rise / self.move

    @property
    def is_sound(self) -> bool:
        return all(self.ratio >= least for move, least in self.standard.least_ratios.items() if self.move > move)

    def __str__(self) -> str:
        doing = "Leaving out" if self.disturbance.branches else "Shuffling"
        return (
            f"{doing} {self.disturbance.part} moves the prediction by {self.move:.0%} of the loss, but changes the "
            f"loss by {self.rise:+.0%}; for a trained part the two are about equal"
        )


def worst_fit(examination: Examination, pictures: Pictures, reading: Reading) -> Fit | None:
    """Of the parts that matter enough to be judged."""
    standard = SMALL_MODELS if examination.is_small else LARGE_MODELS
    least_move = min(standard.least_ratios)
    sound = examination.errors(reading, pictures, ROWS)

    def errors(disturbance: Disturbance, start: int, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(start)
        rows = {role: examination.shapes[role][0] for role in disturbance.matrices}
        shuffles = [
            Layout((role,), 0, tuple(torch.randperm(n, generator=generator).tolist())) for role, n in rows.items()
        ]
        with examination.without(disturbance.branches):
            shuffled = replace(reading, layouts=(*reading.layouts, *shuffles))
            return examination.errors(shuffled, pictures, ROWS[start : start + count])

    def fit(disturbance: Disturbance, runs: list[tuple[int, int]]) -> Fit:
        found = torch.cat([errors(disturbance, *run) for run in runs])
        before = sound[: len(found)]
        loss, moved, after = (x.square().mean(1) for x in (before, found - before, found))
        return Fit(disturbance, float((moved / loss).mean()), float((after / loss).mean()) - 1, standard)

    glances = [fit(disturbance, [(0, pictures.glance)]) for disturbance in _disturbances(examination)]
    suspects = sorted((each for each in glances if each.move > least_move / 2), key=lambda each: each.ratio)
    thirds = [(start, len(TIMES)) for start in range(0, len(ROWS), len(TIMES))]  # each with another shuffle
    fits = [fit(each.disturbance, thirds) for each in suspects[: standard.suspects]]
    judged = [each for each in fits if each.move > least_move]
    return min(judged, key=lambda each: (each.is_sound, each.ratio), default=None)


def _disturbances(examination: Examination) -> Iterator[Disturbance]:
    """Each kind of part in all blocks at once and, in a small model, in each block alone."""

    def groups(parts: list[str]) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for part in parts:
            found[re.sub(r"(input_|middle_|output_)?blocks\.\d+", "blocks.*", part)] += (part,)
        return found | {part: (part,) for part in parts if examination.is_small}

    for name, branches in groups(examination.branches()).items():
        yield Disturbance(name, branches=branches)
    for name, roles in groups([role for role, shape in examination.shapes.items() if len(shape) > 1]).items():
        yield Disturbance(name, matrices=roles)
