"""What a benchmark asks for, and how much arithmetic that takes."""

import random
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from tsubu_export.model.dit import DiTSpec
from tsubu_export.reference.models import Models
from tsubu_export.reference.recipe import latent_shape
from tsubu_runtime.bundle.manifest import MAX_TOKENS, PATCH, Size

_WORDS = (
    "red",
    "green",
    "blue",
    "yellow",
    "white",
    "black",
    "fox",
    "snow",
    "house",
    "tree",
    "river",
    "city",
    "night",
    "bird",
    "sea",
    "sky",
)


@dataclass(frozen=True)
class Workload:
    size: Size
    batch: int = 1
    long: bool = False
    negative: bool = False
    steps: int = 28
    tolerance: float | None = None

    def __str__(self) -> str:
        extras = [f"{MAX_TOKENS} tokens"] * self.long + ["negative prompt"] * self.negative
        return ", ".join(["{}x{}".format(*self.size), f"batch {self.batch}", *extras])

    def call(self, number: int) -> dict[str, Any]:
        """Arguments for `Pipeline`. Each number gives other prompts, so that no cache can help."""
        dice = random.Random(number)

        def text(words: int) -> str:
            return " ".join(dice.choices(_WORDS, k=words))

        return {
            "prompt": [text(MAX_TOKENS if self.long else 8) for _ in range(self.batch)],
            "negative_prompt": text(4) if self.negative else "",
            "width": self.size[0],
            "height": self.size[1],
            "num_inference_steps": self.steps,
            "tolerance": self.tolerance,
            "seed": number * self.batch,
        }

    def operations(self, models: Models) -> tuple[float, float]:
        """Floating-point operations in the products of one evaluation and of decoding, after every exact saving."""
        patches = self.size[0] * self.size[1] // PATCH**2
        evaluation = _evaluation(models.release.spec, patches, MAX_TOKENS if self.long else 9, 1 + self.negative)
        return self.batch * evaluation, self.batch * _decode(models, self.size)


def _evaluation(spec: DiTSpec, patches: int, tokens: int, text_rows: int) -> float:
    blocks, width = 2 * spec.depth + spec.middle_depth, spec.width
    row = blocks * (8 * width + 6 * spec.ffn + 4 * patches) + 4 * spec.depth * width + 16 * spec.channels
    return patches * width * (2 * row + text_rows * blocks * 4 * (width + tokens))


def _decode(models: Models, size: Size) -> float:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        vae = type(models.vae).from_config(models.vae.config)
        vae.decoder(torch.empty(1, *latent_shape(models, *size)))
    counts = counter.get_flop_counts()
    upsampling = sum(sum(counts[name].values()) for name in counts if name.endswith("upsamplers.0"))
    return counter.get_total_flops() - upsampling * (1 - 4 / 9)


def matrix_rate(device: str, dtype: torch.dtype) -> float:
    """The best of several large matrix products, in operations a second."""
    side = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(side, side, device=device).to(dtype), float("inf")
    for _ in range(12):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
