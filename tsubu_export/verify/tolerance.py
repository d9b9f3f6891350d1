"""Finds how much error control a release's own weights can take."""

import math
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from tsubu_export.reference import recipe, sampler
from tsubu_export.reference.models import Models
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.request.framing import Framing

TOLERANCES = (0.01, 0.005, 0.0025, 0.00125)
"""The first was chosen on the demo; see docs/performance.md."""
MOST_ERROR = math.sqrt(10**0.1 - 1)
"""As a share of the card's own BF16 error. Added to that, an independent error of this size costs 1 dB."""
_PROMPTS = (
    "a photograph of a red fox in white snow",
    "a yellow triangle on a blue background",
    "a green field at night",
)
_STEPS, _GUIDANCE = 28, 4.0


def choose_tolerance(
    models: Models, size: Size, report: Callable[[str], None] = lambda _: None, known: float | None = None
) -> float:
    """The largest that moves the median picture by little beside BF16's rounding, or 0. It runs in PyTorch.

    One that is `known` to suit related weights has to pass on just one picture.
    """
    final_state = cache(partial(_final_state, models, size))

    def error(picture: int, tolerance: float) -> float:
        in_fp32, in_bf16 = final_state(picture, False), final_state(picture, True)
        return float((in_fp32(tolerance) - in_fp32(0)).norm() / (in_bf16(0) - in_fp32(0)).norm())

    if known:
        report(f"Confirming a related bundle's tolerance of {known}")
        if error(0, known) <= MOST_ERROR:
            return known
    for tolerance in TOLERANCES:
        report(f"Trying error control at a tolerance of {tolerance}")
        first = error(0, tolerance)
        if first <= MOST_ERROR / 4:  # a picture takes Small half a minute on two cores, so a clear case gets only one
            return tolerance
        if first <= MOST_ERROR * 4:
            others = (error(picture, tolerance) for picture in range(1, len(_PROMPTS)))
            if statistics.median([first, *others]) <= MOST_ERROR:
                return tolerance
    return 0.0


@torch.no_grad()
def _final_state(models: Models, size: Size, picture: int, bf16: bool) -> Callable[[float], Tensor]:
    """For any tolerance. All take one path until the first skip, and its evaluations are made once."""
    dit, (hidden, valid) = models.dit, recipe.encode_prompts(models, [_PROMPTS[picture], ""], bf16=False)
    scalars = torch.from_numpy(Framing(*size, *size, rounding=models.size_rounding).scalars())[None]
    text, global_text = dit.text_conditioner(hidden, valid)
    context = global_text + dit.micro_conditioner(scalars)
    noise = torch.randn(1, *recipe.latent_shape(models, *size), generator=torch.Generator().manual_seed(picture))
    made: dict[tuple[bytes, float], Tensor] = {}

    def residual(state: Tensor, time: Tensor) -> Tensor:
        if time == 0:  # its weight is sin 0
            return torch.zeros_like(state)
        if (key := (state.numpy().tobytes(), float(time))) not in made:
            condition = dit.time_conditioner(time[None]) + context
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                positive, negative = dit.denoise(state.expand(2, -1, -1, -1), condition, text, valid).chunk(2)
            made[key] = sampler.guide(positive, negative, _GUIDANCE)
        return made[key]

    def sample(tolerance: float) -> Tensor:
        with torch.no_grad(), recipe.bf16_on_any_processor() if bf16 else nullcontext():
            return sampler.heun(residual, noise, models.boundary_mean.view(-1, 1, 1), _STEPS, tolerance=tolerance)

    return sample
