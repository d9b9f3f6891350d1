"""What a model's networks meet while it draws its own pictures."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tsubu_export.reference import recipe, sampler
from tsubu_export.reference.models import Models
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.request.framing import Framing

_EVALUATIONS, _GUIDANCE = 7, 4.0


class Row(NamedTuple):
    """One pass through the DiT."""

    time: float
    with_text: bool
    residual: Callable[[], Tensor]


Watch = Callable[[Row], Tensor]
"""Runs a row, and gives its residual."""


class Trajectory(NamedTuple):
    embeddings: Tensor
    latent: Tensor


def trajectories(models: Models, prompts: Sequence[str], sizes: Sequence[Size], watch: Watch) -> list[Trajectory]:
    """The first is in the default bucket, and the others are spread over all. Together they cover time evenly.

    `watch` gets one row of each evaluation: the prompt's, or for a third of them the empty prompt's.
    """
    with_text = itertools.cycle([True, True, False])

    def guided(positive: Row, negative: Row) -> Tensor:
        if next(with_text):
            return sampler.guide(watch(positive), negative.residual(), _GUIDANCE)
        return sampler.guide(positive.residual(), watch(negative), _GUIDANCE)

    def draw(index: int, prompt: str) -> Trajectory:
        size, lag = sizes[index * len(sizes) // len(prompts)], (index + 0.5) / len(prompts)
        return _draw(models, prompt, size, index, lag, guided)

    return list(itertools.starmap(draw, enumerate(prompts)))


def _draw(
    models: Models, prompt: str, size: Size, seed: int, lag: float, guided: Callable[[Row, Row], Tensor]
) -> Trajectory:
    """A few Euler steps from noise, in FP32. The first is `lag` times as long as the next."""
    embeddings = models.embed(models.tokenize(prompt))[None]
    hidden = {True: models.encode(embeddings), False: models.empty_hidden}
    scalars = torch.from_numpy(Framing(*size, *size, rounding=models.size_rounding).scalars())[None]

    def row(state: Tensor, time: Tensor, with_text: bool) -> Row:
        valid = torch.ones(hidden[with_text].shape[:2], dtype=torch.bool)
        return Row(float(time), with_text, partial(models.dit, state, time[None], hidden[with_text], valid, scalars))

    x = torch.randn(1, *recipe.latent_shape(models, *size), generator=torch.Generator().manual_seed(seed))
    times = torch.tensor([0, *((index + lag) / _EVALUATIONS for index in range(_EVALUATIONS)), 1])
    for time, end in itertools.pairwise(times):
        residual = guided(row(x, time, True), row(x, time, False)) if time else torch.zeros_like(x)  # times sin 0
        x = x + (end - time) * sampler.velocity(x, time, residual, models.boundary_mean.view(-1, 1, 1))
    return Trajectory(embeddings, x)
