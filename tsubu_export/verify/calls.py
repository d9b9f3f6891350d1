"""Whole calls, from text to the final state, that put every table of a bundle and the host's loop on trial."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from tsubu_export.reference import recipe, sampler
from tsubu_export.reference.models import Models
from tsubu_export.verify.cases import Cases, limits_for, twice
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling.probes import distance
from tsubu_runtime.sampling.rows import to_patches


@dataclass(frozen=True)
class Outcome:
    job: Job
    patches: np.ndarray  # [H/32 * W/32, 128]
    limits: dict[str, float]


def guided_residual(
    models: Models,
    encode: Callable[[str, bool], tuple[Tensor, Tensor]],
    job: Job,
    bf16: bool,
    state: Tensor,
    time: Tensor,
) -> Tensor:
    """One evaluation, without the rows that have no weight. `encode` gives a text's hidden states and their mask."""

    def row(text: str) -> Tensor:
        hidden, valid = encode(text, bf16)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return models.dit(state, time.expand(1), hidden, valid, recipe.size_scalars([job])).float()

    if time == 0:  # its weight is sin 0
        return torch.zeros_like(state)
    positive = row(job.prompt.text)
    return positive if job.guidance == 1 else sampler.guide(positive, row(job.negative_prompt.text), job.guidance)


def reference_calls(models: Models, cases: Cases) -> list[Outcome]:
    """A batch of three prompts, error control, the sampler with a memory, and one evaluation in every bucket."""
    batch = cases.jobs(cases.oblong, 3, steps=3)
    others = [replace(batch[2], tolerance=1.0), replace(batch[2], sampler="multistep")]
    sizes = sorted(cases.sizes, key=math.prod)  # those of one area share a compiled step, while it is still loaded
    buckets = [replace(cases.jobs(size, 1, steps=2)[0], sampler="euler", guidance=1.0) for size in sizes]
    encode = cache(lambda text, bf16: recipe.encode_prompts(models, [text], bf16))

    def final_state(job: Job, bf16: bool) -> Tensor:
        residual = partial(guided_residual, models, encode, job, bf16)
        noise, mean = recipe.starting_noise(models, [job]), models.boundary_mean.view(-1, 1, 1)
        if job.tolerance:
            return sampler.heun(residual, noise, mean, job.steps, tolerance=job.tolerance)
        return sampler.SAMPLERS[job.sampler](residual, noise, mean, job.steps)

    def outcomes(jobs: list[Job]) -> list[Outcome]:
        fp32, bf16 = twice(lambda bf16: {str(index): final_state(job, bf16) for index, job in enumerate(jobs)})
        limits = limits_for(max(distance(bf16[index], fp32[index]) for index in fp32))
        states = map(to_patches, fp32.values())
        return [Outcome(job, x.reshape(-1, x.shape[-1]), limits) for job, x in zip(jobs, states, strict=True)]

    return outcomes(batch) + outcomes(others) + outcomes(buckets)
