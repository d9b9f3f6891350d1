"""The card's Boundary Rectified Flow sampler, with nothing dropped or rearranged, and the two others."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Residual = Callable[[Tensor, Tensor], Tensor]
"""(state [B, 32, h, w], time []) to the guided FP32 residual."""


def velocity(state: Tensor, time: Tensor, residual: Tensor, mean: Tensor) -> Tensor:
    """Noise is at time 0 and data at time 1. `time` and `mean` broadcast against `state`."""
    quarter_turn = math.pi * time / 2
    return quarter_turn.cos() * (mean - state) + quarter_turn.sin() * state + (math.pi * time).sin() * residual


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    return unconditional.float() + scale * (conditional.float() - unconditional.float())


def heun(
    residual: Residual, noise: Tensor, mean: Tensor, steps: int, first_step: int = 0, tolerance: float = 0.0
) -> Tensor:
    """With a tolerance of 0 it is the card's loop. Any other is for one image at a time."""
    times = torch.linspace(0, 1, steps + 1, device=noise.device)
    x, standing = noise, None
    for index in range(first_step, steps):
        start, end = times[index], times[index + 1]
        slope = velocity(x, start, residual(x, start), mean) if standing is None else standing
        guess = x + (end - start) * slope
        if index == steps - 1:  # at time 1 the velocity is the state itself
            return x + (end - start) * (slope + guess) / 2
        end_slope = velocity(guess, end, residual(guess, end), mean)
        x = x + (end - start) * (slope + end_slope) / 2
        close = tolerance and (tolerance == 1 or (x - guess).norm() < tolerance * 4 * end * x.norm())
        standing = end_slope if close else None
    return x


def euler(residual: Residual, noise: Tensor, mean: Tensor, steps: int, first_step: int = 0) -> Tensor:
    x = noise
    for time in torch.linspace(0, 1, steps + 1, device=noise.device)[first_step:-1]:
        x = x + velocity(x, time, residual(x, time), mean) / steps
    return x


def multistep(residual: Residual, noise: Tensor, mean: Tensor, steps: int, first_step: int = 0) -> Tensor:
    """Two-step Adams-Bashforth, which ends as Heun does."""
    x, earlier = noise, None
    for index, time in enumerate(torch.linspace(0, 1, steps + 1, device=noise.device)[first_step:-1], first_step):
        slope = velocity(x, time, residual(x, time), mean)
        guess = x + (slope if earlier is None else 1.5 * slope - 0.5 * earlier) / steps
        x, earlier = (x + (slope + guess) / (2 * steps) if index == steps - 1 else guess), slope
    return x


SAMPLERS: dict[str, Callable[..., Tensor]] = {"heun": heun, "euler": euler, "multistep": multistep}
