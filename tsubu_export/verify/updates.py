"""Inputs for the start and update stages, with what the reference's formulas make of them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsubu_export.graphs import schedules
from tsubu_export.reference import sampler
from tsubu_export.reference.models import Models
from tsubu_runtime.backends import Arrays
from tsubu_runtime.bundle.manifest import PATCH, Size

_STEPS = 24
_GUIDANCE = 3.0


class _Image(NamedTuple):
    step: int
    """Where it starts, and for the update, the step that it is finishing. Step i's two rows are 2i and 2i + 1."""
    skips: bool


def sampler_cases(models: Models, size: Size, count: int) -> Iterator[tuple[str, Arrays, Arrays]]:
    """(stage, inputs, outputs) for Heun. The images are at different places, and just either side of the tolerance.

    All are edits, and every other one keeps some of its source.
    """
    images = list(itertools.islice(itertools.cycle([_Image(0, True), _Image(1, False), _Image(1, True)]), count))
    generator, mean = torch.Generator().manual_seed(0), models.boundary_mean.repeat_interleave(4)
    state, previous, positive, negative = torch.randn(4, count, size[0] * size[1] // PATCH**2, 128, generator=generator)
    noise, source, draws = torch.randn(3, *state.shape, generator=generator)
    kept = (draws > 0) & (torch.arange(count) % 2 == 0).view(-1, 1, 1)
    schedule = torch.from_numpy(schedules.schedule("heun", _STEPS))
    timeline = torch.randn(len(schedule), models.release.spec.width, generator=generator)
    tables = {"schedule": schedule, "timeline": timeline, "noise": noise, "source": source, "kept": kept.float()}

    def keeping(index: int, x: Tensor, step: int) -> Tensor:
        return torch.where(kept[index], noise[index].lerp(source[index], step / _STEPS), x)

    def started(index: int, image: _Image) -> dict[str, Tensor | float]:
        x = noise[index].lerp(source[index], image.step / _STEPS)
        velocity = sampler.velocity(x, torch.tensor(0.0), torch.tensor(0.0), mean) * (image.step == 0)
        place = max(1, 2 * image.step)
        return {
            "state": keeping(index, x + velocity / _STEPS, max(1, image.step)),
            "previous": velocity,
            "has_previous": image.step == 0,
            "place": place,
            "time": timeline[place],
            "progress": torch.tensor([image.step, 0, _STEPS - max(1, image.step)]),
        }

    def updated(index: int, image: _Image) -> dict[str, Tensor | float]:
        time, residual = (
            torch.tensor((image.step + 1) / _STEPS),
            sampler.guide(positive[index], negative[index], _GUIDANCE),
        )
        velocity = sampler.velocity(state[index], time, residual, mean)
        x = state[index] + (velocity - previous[index]) / (2 * _STEPS)
        free = ~kept[index]
        tolerance = float((x - state[index])[free].norm() / x[free].norm() / sampler.slack(time, _STEPS))
        estimate = keeping(index, x + (1 - time) * velocity, _STEPS)
        x = keeping(index, x + velocity / _STEPS * image.skips, image.step + 1 + image.skips)
        place = 2 * image.step + 2 + image.skips
        progress = torch.tensor([image.step + 1.0, 6, _STEPS - image.step - 1 - image.skips])
        outputs: dict[str, Tensor | float] = {
            "state": x,
            "previous": velocity,
            "place": place,
            "time": timeline[place],
            "progress": progress,
        }
        others: dict[str, Tensor | float] = {
            "tolerance": tolerance * (1.01 if image.skips else 0.99),
            "estimate": estimate,
            "next_has_previous": 1,
        }
        return others | {f"next_{name}": value for name, value in outputs.items()}

    first_steps = torch.tensor([float(image.step) for image in images])
    inputs = tables | {"first_step": first_steps}
    yield "start", _arrays(inputs), _arrays(_stacked(list(itertools.starmap(started, enumerate(images)))))

    outputs = _stacked(list(itertools.starmap(updated, enumerate(images))))
    inputs = tables | {
        "residual": torch.cat([negative, positive]),
        "negative": torch.arange(count, dtype=torch.int32),
        "positive": torch.arange(count, 2 * count, dtype=torch.int32),
        "guidance": torch.full([count], _GUIDANCE),
        "tolerance": outputs.pop("tolerance"),
        "has_previous": torch.ones(count),
        "place": 2 * first_steps + 1,
        "state": state,
        "previous": previous,
        "progress": torch.full([count, 3], 5.0),
    }
    yield "update", _arrays(inputs), _arrays(outputs)


def _stacked(each: list[dict[str, Tensor | float]]) -> dict[str, Tensor]:
    return {name: torch.stack([torch.as_tensor(one[name]).float() for one in each]) for name in each[0]}


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in tensors.items()}
