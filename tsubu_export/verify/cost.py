"""What eight bits cost: whole pictures against FP32 PyTorch's, on prompts that calibration didn't see."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch

from tsubu_export.reference import recipe
from tsubu_export.reference.models import Models
from tsubu_export.verify.pictures import psnr, rms
from tsubu_runtime import Job, Pipeline
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.request.jobs import Planner

_FIRST_SEED = 100


def held_out_jobs(bundle: Bundle, prompts: Sequence[str]) -> list[Job]:
    """With a call's defaults, error control included."""
    return Planner(bundle)(list(prompts), seed=_FIRST_SEED)


@torch.no_grad()
def drawn_by(painter: Models | Pipeline, jobs: Sequence[Job]) -> np.ndarray:
    """[jobs, H, W, 3] in [0, 1]."""
    if isinstance(painter, Pipeline):
        return painter.run(jobs, "np").images
    return np.concatenate([recipe.picture(painter, job, tolerance=job.tolerance).numpy() for job in jobs])


def median_and_worst(wanted: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """In dB."""
    each = [psnr(rms(*pair)) for pair in zip(wanted, found, strict=True)]
    return statistics.median(each), min(each)
