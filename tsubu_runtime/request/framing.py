"""Size and crop conditioning."""

import math
from dataclasses import dataclass

import numpy as np

from tsubu_runtime.bundle.manifest import PATCH, SizeRounding

_BITS = {"float64": 24, "float32": 24, "float16": 11, "bfloat16": 8}  # of the finished scalar's significand


def _rounded(value: float, bits: int = 24) -> float:
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)


@dataclass(frozen=True)
class Framing:
    """A picture as a crop of an original that was resized to just cover it."""

    width: int
    height: int
    original_width: int
    original_height: int
    left: int = 0
    top: int = 0
    rounding: SizeRounding = "float64"
    """How training computed the scalars: in double precision, in FP32, or in double and then kept in 16 bits."""

    @property
    def slack(self) -> tuple[int, int]:
        """How far the crop can move right, and down."""
        scale = max(self.width / self.original_width, self.height / self.original_height)
        return round(self.original_width * scale) - self.width, round(self.original_height * scale) - self.height

    def latent_shape(self, channels: int) -> tuple[int, int, int]:
        return channels, 2 * self.height // PATCH, 2 * self.width // PATCH

    def scalars(self) -> np.ndarray:
        """The card's seven."""
        across, down = self.slack
        aspect = math.log(self.width / self.height) / math.log(4)
        if self.rounding == "float32":  # the others take a single inexact operation, so they come out the same
            aspect = _rounded(math.log(_rounded(self.width / self.height))) / _rounded(math.log(4))
        values = [
            *(min(max(math.log2(side / 512), -3), 3) for side in (self.original_width, self.original_height)),
            *(math.log2(side / 512) for side in (self.width, self.height)),
            self.left / max(across, 1),
            self.top / max(down, 1),
            aspect,
        ]
        return np.array([_rounded(value, _BITS[self.rounding]) for value in values], np.float32)

    def features(self) -> np.ndarray:
        """[448]. The angles reach 2^31 pi, where an engine's sine and any other rounding give different values."""
        angles = np.ldexp(np.float32(math.pi) * self.scalars()[:, None], np.arange(32)).astype(np.float64)
        return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32).ravel()
