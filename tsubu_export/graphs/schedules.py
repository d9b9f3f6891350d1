"""Samplers as tables. Each row is one velocity, and one update of the state:

    velocity = of_mean * mean + of_state * state + of_residual * residual
    state    = keep * state + advance * velocity + recall * previous velocity

The first row is at time 0, where the residual has no weight, so it needs no evaluation of the network.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

COLUMNS = (
    "time",
    "of_mean",
    "of_state",
    "of_residual",
    "keep",
    "advance",
    "recall",
    "slack",  # the last row's velocity stands in if it moved the state by less than this times the tolerance
    "steps_done",  # before this row
    "fewest_left",  # evaluations, this row's included
)
ROW_MULTIPLE = 32
"""A schedule ends with rows that do nothing, up to a multiple of this, so that a GPU meets few distinct shapes."""


class Update(NamedTuple):
    step: int  # whose start is its time
    advance: float  # in units of one step, like the recall
    recall: float
    ends_a_step: bool = True
    repeats: bool = False  # the last row's time


def _heun(steps: int) -> list[Update]:
    # The state holds the Euler guess, so the correction is half the change of slope.
    updates = [Update(0, 1, 0, ends_a_step=False)]
    for index in range(1, steps):
        updates += [Update(index, 0.5, -0.5), Update(index, 1, 0, ends_a_step=index == steps - 1, repeats=True)]
    return updates


def _euler(steps: int) -> list[Update]:
    return [Update(index, 1, 0) for index in range(steps)]


def _multistep(steps: int) -> list[Update]:
    """Two-step Adams-Bashforth."""
    return [Update(0, 1, 0)] + [Update(index, 1.5, -0.5) for index in range(1, steps)]


class _Sampler(NamedTuple):
    label: str
    updates: Callable[[int], list[Update]]
    ends_with_a_trapezoid: bool


_SAMPLERS = {
    "heun": _Sampler("Heun", _heun, ends_with_a_trapezoid=True),
    "euler": _Sampler("Euler", _euler, ends_with_a_trapezoid=False),
    "multistep": _Sampler("Multistep", _multistep, ends_with_a_trapezoid=True),
}
LABELS = {name: sampler.label for name, sampler in _SAMPLERS.items()}


def schedule(sampler: str, steps: int) -> np.ndarray:
    """[rows, `COLUMNS`]"""
    index, advance, recall, ends_a_step, repeats = np.array(_SAMPLERS[sampler].updates(steps), np.float64).T
    time, dt = (index / steps).astype(np.float32).astype(np.float64), 1 / steps
    cos, sin = np.cos(math.pi * time / 2), np.sin(math.pi * time / 2)
    weights = np.stack([np.ones_like(time), advance * dt, recall * dt])  # keep, advance, recall
    if _SAMPLERS[sampler].ends_with_a_trapezoid:
        # The velocity at time 1 is the guess that the last row makes, so the trapezoid rule costs no evaluation:
        # state + dt / 2 * (velocity + guess).
        weights[:, -1] = np.array([1, dt / 2, 0]) + dt / 2 * weights[:, -1]
    steps_done = ends_a_step.cumsum() - ends_a_step
    fewest_left = (1 - repeats)[::-1].cumsum()[::-1] + repeats
    slack = repeats * 4 * time * min(1, steps / 28)  # an early error has longer to grow, and a long step carries it far
    rows = np.stack([time, cos, sin - cos, np.sin(math.pi * time), *weights, slack, steps_done, fewest_left], 1)
    idle = dict.fromkeys(COLUMNS, 0.0) | {"time": time[-1], "keep": 1, "steps_done": steps}
    return np.vstack([rows, *[list(idle.values())] * (ROW_MULTIPLE - len(rows) % ROW_MULTIPLE)]).astype(np.float32)
