"""The card's Boundary Rectified Flow sampler, with nothing dropped or rearranged, and the two others."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Residual = Callable[[Tensor, Tensor], Tensor]
"""(state [B, 32, h, w], time []) to the guided FP32 residual."""


class Kept(NamedTuple):
    """The cells outside an inpainting mask, and the one velocity that they have at all times."""

    cells: Tensor
    velocity: Tensor


def velocity(state: Tensor, time: Tensor, residual: Tensor, mean: Tensor) -> Tensor:
    """Noise is at time 0 and data at time 1. `time` and `mean` broadcast against `state`."""
    quarter_turn = math.pi * time / 2
    return quarter_turn.cos() * (mean - state) + quarter_turn.sin() * state + (math.pi * time).sin() * residual


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    return unconditional.float() + scale * (conditional.float() - unconditional.float())


def slack(time: Tensor, steps: int) -> Tensor:
    """How far Heun's correction may move the state, relative to its length and to the tolerance."""
    return 4 * time * min(steps, 28) / 28


def heun(
    residual: Residual,
    noise: Tensor,
    mean: Tensor,
    steps: int,
    first_step: int = 0,
    kept: Kept | None = None,
    tolerance: float = 0.0,
) -> Tensor:
    """With a tolerance of 0 it is the card's loop. Any other is for one image at a time."""
    times = torch.linspace(0, 1, steps + 1, device=noise.device)
    x, standing = noise, None
    for index in range(first_step, steps):
        start, end = times[index], times[index + 1]
        slope = _keeping(kept, velocity(x, start, residual(x, start), mean)) if standing is None else standing
        guess = x + (end - start) * slope
        if index == steps - 1:  # at time 1 the velocity is the state itself
            return x + (end - start) * (slope + _keeping(kept, guess)) / 2
        end_slope = _keeping(kept, velocity(guess, end, residual(guess, end), mean))
        x = x + (end - start) * (slope + end_slope) / 2
        free = x if kept is None else x * ~kept.cells
        close = tolerance and (tolerance == 1 or (x - guess).norm() < tolerance * slack(end, steps) * free.norm())
        standing = end_slope if close else None
    return x


def euler(
    residual: Residual, noise: Tensor, mean: Tensor, steps: int, first_step: int = 0, kept: Kept | None = None
) -> Tensor:
    x = noise
    for time in torch.linspace(0, 1, steps + 1, device=noise.device)[first_step:-1]:
        x = x + _keeping(kept, velocity(x, time, residual(x, time), mean)) / steps
    return x


def multistep(
    residual: Residual, noise: Tensor, mean: Tensor, steps: int, first_step: int = 0, kept: Kept | None = None
) -> Tensor:
    """Two-step Adams-Bashforth, which ends as Heun does."""
    x, earlier = noise, None
    for index, time in enumerate(torch.linspace(0, 1, steps + 1, device=noise.device)[first_step:-1], first_step):
        slope = _keeping(kept, velocity(x, time, residual(x, time), mean))
        guess = x + (slope if earlier is None else 1.5 * slope - 0.5 * earlier) / steps
        x, earlier = (x + (slope + _keeping(kept, guess)) / (2 * steps) if index == steps - 1 else guess), slope
    return x


def _keeping(kept: Kept | None, slope: Tensor) -> Tensor:
    return slope if kept is None else torch.where(kept.cells, kept.velocity, slope)


SAMPLERS: dict[str, Callable[..., Tensor]] = {"heun": heun, "euler": euler, "multistep": multistep}
