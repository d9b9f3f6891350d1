"""What the card makes of a request before any network runs: its text, its size scalars and its noise.

The runtime has versions of its own, which these judge.
"""

import math
import unicodedata
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

MAX_TOKENS = 96
PIXELS_PER_LATENT = 16


class Prompt(Protocol):
    @property
    def text(self) -> str: ...


class Framing(Protocol):
    """A picture as a crop of an original that was resized to just cover it."""

    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def original_width(self) -> int: ...
    @property
    def original_height(self) -> int: ...
    @property
    def left(self) -> int: ...
    @property
    def top(self) -> int: ...
    @property
    def rounding(self) -> str: ...


class Edit(Protocol):
    """A picture to start from, at the size of the result, and where to repaint it."""

    @property
    def pixels(self) -> np.ndarray: ...
    @property
    def mask(self) -> np.ndarray | None: ...
    @property
    def strength(self) -> float: ...


class Request(Protocol):
    """The settings of one picture. The runtime's `Job` has them, beside results of its own that are never read here."""

    @property
    def prompt(self) -> Prompt: ...
    @property
    def negative_prompt(self) -> Prompt: ...
    @property
    def framing(self) -> Framing: ...
    @property
    def steps(self) -> int: ...
    @property
    def guidance(self) -> float: ...
    @property
    def seed(self) -> int: ...
    @property
    def sampler(self) -> str: ...
    @property
    def edit(self) -> Edit | None: ...


def normalize_caption(caption: str) -> str:
    spaced = (" " if character in "\r\n\t" else character for character in unicodedata.normalize("NFC", caption))
    return " ".join("".join(character for character in spaced if unicodedata.category(character) != "Cc").split())


def micro_scalars(framing: Framing) -> Tensor:
    """[7]. `framing.rounding` names the type that training is taken to have had them in."""
    width, height = framing.width, framing.height
    scale = max(width / framing.original_width, height / framing.original_height)
    resized_width, resized_height = round(framing.original_width * scale), round(framing.original_height * scale)

    def step(value: float) -> float:
        return float(np.float32(value)) if framing.rounding == "float32" else value

    scalars = [
        np.clip(math.log2(framing.original_width / 512), -3, 3),
        np.clip(math.log2(framing.original_height / 512), -3, 3),
        math.log2(width / 512),
        math.log2(height / 512),
        framing.left / max(resized_width - width, 1),
        framing.top / max(resized_height - height, 1),
        step(math.log(step(width / height))) / step(math.log(4)),
    ]
    if framing.rounding == "float16":  # PyTorch would round twice, through FP32
        return torch.from_numpy(np.array(scalars, np.float16)).float()
    return torch.tensor(scalars, dtype=torch.float64).to(getattr(torch, framing.rounding)).float()


def cuda_randn(seed: int, shape: tuple[int, ...]) -> Tensor:
    """What `torch.randn` draws from a CUDA generator with that seed, on a machine that has none.

    Each element has its own subsequence, which is the counter's third word, and takes the sine half of Box-Muller.
    """
    counter = np.zeros((4, math.prod(shape)), np.uint64)
    counter[2] = np.arange(counter.shape[1])
    words = torch.from_numpy(_philox(counter, [seed % 2**32, seed // 2**32])[:2].astype(np.float32))
    first, second = (words + 0.5) / 2**32  # uniform in (0, 1]
    return ((-2 * first.log()).sqrt() * (2 * math.pi * second).sin()).view(shape)


def _philox(counter: np.ndarray, key: list[int]) -> np.ndarray:
    """Philox4x32-10, on columns of four 32-bit words."""
    for _ in range(10):
        high_0, low_0 = np.divmod(counter[0] * np.uint64(0xD2511F53), np.uint64(2**32))
        high_2, low_2 = np.divmod(counter[2] * np.uint64(0xCD9E8D57), np.uint64(2**32))
        counter = np.stack([high_2 ^ counter[1] ^ key[0], low_2, high_0 ^ counter[3] ^ key[1], low_0])
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter
