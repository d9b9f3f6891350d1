"""Samplers as tables. Each row is one evaluation of the velocity, and one update of the state:

    velocity = of_mean * mean + of_state * state + of_residual * residual
    state    = keep * state + advance * velocity + recall * previous velocity

A row is (time, of_mean, of_state, of_residual, keep, advance, recall). The first is at time 0, where the
residual has no weight, so the runtime applies it without running the network.
"""

import math
from collections.abc import Callable

import numpy as np

Update = tuple[int, float, float]
"""(index of the time, advance, recall), the last two in units of one step."""


def _heun(steps: int) -> list[Update]:
    # The state holds the Euler guess, so the correction is half the change of slope.
    return [(0, 1, 0)] + [update for index in range(1, steps) for update in ((index, 0.5, -0.5), (index, 1, 0))]


def _euler(steps: int) -> list[Update]:
    return [(index, 1, 0) for index in range(steps)]


def _multistep(steps: int) -> list[Update]:
    """Two-step Adams-Bashforth."""
    return [(0, 1, 0)] + [(index, 1.5, -0.5) for index in range(1, steps)]


_UPDATES: dict[str, Callable[[int], list[Update]]] = {"heun": _heun, "euler": _euler, "multistep": _multistep}
LABELS = {"heun": "Heun", "euler": "Euler", "multistep": "Multistep"}


def schedule(sampler: str, steps: int) -> np.ndarray:
    index, advance, recall = np.array(_UPDATES[sampler](steps), np.float64).T
    time, dt = (index / steps).astype(np.float32).astype(np.float64), 1 / steps
    cos, sin = np.cos(math.pi * time / 2), np.sin(math.pi * time / 2)
    rows = np.stack([time, cos, sin - cos, np.sin(math.pi * time), np.ones_like(time), advance * dt, recall * dt], 1)
    if sampler != "euler":
        # The velocity at time 1 is the guess that this row makes, so the trapezoid rule costs no evaluation:
        # state + dt / 2 * (velocity + guess).
        rows[-1, 4:] = np.array([1, dt / 2, 0]) + dt / 2 * rows[-1, 4:]
    return rows.astype(np.float32)
