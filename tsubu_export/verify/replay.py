"""Holds an eight-bit loop to its simulation one evaluation at a time.

Two right runs round a few codes differently, and a few long steps amplify that by a factor that varies from run to run.
So one run's final state is no yardstick for another's. Here PyTorch follows the back end's own path instead, and no
error is carried from one evaluation to the next.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsubu_export.reference import editing, recipe, sampler
from tsubu_export.reference.models import Models
from tsubu_export.verify.calls import guided_residual
from tsubu_export.verify.cases import FP32_LIMIT, limits_for, twice
from tsubu_export.verify.compare import Finding
from tsubu_runtime import Job, NumericalError
from tsubu_runtime.backends import Backend
from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.request.jobs import Planner
from tsubu_runtime.sampling import loop
from tsubu_runtime.sampling.probes import distance
from tsubu_runtime.sampling.rows import from_patches, to_patches
from tsubu_runtime.sampling.stages import Stages

_Measure = Callable[[np.ndarray, np.ndarray], float]


class _Run(NamedTuple):
    """What a back end made of one job."""

    source: Tensor  # [1, 32, H/16, W/16]: an edit's picture, encoded
    states: Tensor  # [evaluations + 1, 32, H/16, W/16]: what each starts from, and the final one
    times: Tensor  # [evaluations, width], embedded
    residuals: Tensor  # [evaluations, 32, H/16, W/16], guided


class _KnownSource(Models):
    """Gives the reference's edit the back end's encoding of the picture."""

    def __init__(self, models: Models, source: Tensor) -> None:
        super().__init__(models.release)
        self._source = source

    def encode_pixels(self, pixels: Tensor, bf16: bool = False) -> Tensor:
        return self._source


def replay(models: Models, backend: Backend, job: Job) -> list[Finding]:
    """The states have FP32's limit. What the networks give may be twice as far from PyTorch's as its BF16 is."""
    label = f"{job.framing.width}x{job.framing.height}, {job.steps} {job.sampler} steps"
    finding = partial(Finding, backend.name, backend.precision, "pipeline", f"{label}, an edit" if job.edit else label)

    def beside_bf16(output: str, compute: Callable[[bool], Tensor], measure: _Measure = distance) -> Finding:
        fp32, bf16 = (side[output] for side in twice(lambda bf16: {output: compute(bf16)}))
        return finding(output, measure(getattr(run, output).numpy(), fp32), limits_for(measure(bf16, fp32))["bf16"])

    def embedded_times(bf16: bool) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return models.dit.time_conditioner(times)

    def residuals(bf16: bool) -> Tensor:
        residual = partial(guided_residual, models, encode, job, bf16)
        return torch.cat([residual(state[None], time) for state, time in zip(states[:-1], times, strict=True)])

    try:
        run = _record(backend, job)
    except NumericalError:
        return [finding("states", np.inf, FP32_LIMIT)]
    states, times = _follow(models, job, run)
    encode = cache(lambda text, bf16: recipe.encode_prompts(models, [text], bf16))
    findings = [
        finding("states", distance(run.states.numpy(), states.numpy()), FP32_LIMIT),
        beside_bf16("times", embedded_times),
        beside_bf16("residuals", residuals, _median_distance),
    ]
    if job.edit:
        pixels = torch.tensor(job.edit.pixels)[None] / 255
        findings.append(beside_bf16("source", partial(models.encode_pixels, pixels)))
    return findings


def _median_distance(found: np.ndarray, wanted: np.ndarray) -> float:
    """Over the patches of all evaluations. Where a picture is undecided, a few of them can hold most of the error."""
    if found.shape != wanted.shape or not np.isfinite(found).all():
        return np.inf
    error, length = (np.linalg.norm(to_patches(each), axis=-1) for each in (found - wanted, wanted))
    return float(np.median(error / np.maximum(length, 1e-30)))


def _record(backend: Backend, job: Job) -> _Run:
    """From the text again, so that the bundle's tokenizer is on trial too."""
    bundle = backend.bundle
    stages, tokenize = Stages(bundle, backend), Planner(bundle).tokenize
    jobs = [replace(job, prompt=tokenize(job.prompt.text), negative_prompt=tokenize(job.negative_prompt.text))]
    (tensors,) = stages.condition(jobs, stages.encode(jobs, {}), stages.encode_sources(jobs, {}))

    def latents(patches: np.ndarray) -> Tensor:
        grid = patches.reshape(len(patches), job.framing.height // PATCH, job.framing.width // PATCH, -1)
        return torch.tensor(from_patches(grid))

    states, times, residuals = [latents(tensors["state"])], [torch.tensor(tensors["time"])], []
    with backend.workspace(tensors) as workspace:
        workspace.depth = 1  # or a GPU would be further on than the evaluation that is read
        for _ in loop.follow(bundle.manifest.loop, workspace, len(tensors["schedule"]), job.steps):
            rows = latents(workspace.read("residual"))  # the prompt's comes first
            residuals.append(sampler.guide(rows[:1], rows[-1:], job.guidance))
            states.append(latents(workspace.read("state")))
            times.append(torch.tensor(workspace.read("time")))
    return _Run(latents(tensors["source"]), torch.cat(states), torch.cat(times[:-1]), torch.cat(residuals))


def _follow(models: Models, job: Job, run: _Run) -> tuple[Tensor, Tensor]:
    """The states and the times that the reference's sampler goes through, given the run's source and residuals."""
    recorded, states, times = iter(run.residuals), [], []

    def residual(state: Tensor, time: Tensor) -> Tensor:
        if time == 0:  # its weight is sin 0
            return torch.zeros_like(state)
        states.append(state)
        times.append(time)
        return next(recorded, torch.zeros_like(state))  # a run that ends early fails by its shapes

    state, first_step, kept = recipe.starting_noise(models, [job]), 0, None
    if job.edit:
        state, first_step, kept = editing.beginning(_KnownSource(models, run.source), job.edit, state, job.steps, False)
    mean = models.boundary_mean.view(-1, 1, 1)
    final = sampler.SAMPLERS[job.sampler](residual, state, mean, job.steps, first_step, kept)
    return torch.cat([*states, final]), torch.stack(times)
