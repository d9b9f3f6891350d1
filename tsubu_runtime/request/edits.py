"""A picture to start from: fitted to a bucket, with its mask and its strength."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request import mask_kinds, pictures


@dataclass(frozen=True, eq=False)
class Edit:
    pixels: np.ndarray = field(repr=False)
    """Uint8 [H, W, 3], at the size of the result."""
    mask: np.ndarray | None = field(repr=False)
    """Bool [H, W], true where it is repainted."""
    strength: float

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def leaves_a_trace(self) -> bool:
        """Without one, it is plain text to image."""
        return self.mask is not None or self.strength < 1

    def first_step(self, steps: int) -> int:
        return steps - max(1, math.floor(steps * self.strength))

    def fits(self, size: Size) -> bool:
        """For one that a caller has made or changed."""

        def holds(array: Any, dtype: type, *shape: int) -> bool:
            return isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape

        mask_fits = self.mask is None or (holds(self.mask, np.bool_, *size[::-1]) and bool(self.mask.any()))
        return holds(self.pixels, np.uint8, *size[::-1], 3) and mask_fits and _is_strength(self.strength)


def default_strength(masked: bool) -> float:
    return 1.0 if masked else 0.75


def nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """The nearest in shape, so that little is cropped. Among equals, the nearest in scale."""

    def distance(bucket: Size) -> tuple[Fraction, Fraction]:
        across, down = Fraction(size[0], bucket[0]), Fraction(size[1], bucket[1])
        return max(across / down, down / across), max(across * down, 1 / (across * down))

    return min(buckets, key=distance)


def make_edits(image: Any, mask_image: Any, strength: Any, prompts: int, buckets: Sequence[Size]) -> list[Edit]:
    """One for each prompt, all in one of `buckets`. Those of the same image and mask are one object."""
    if strength is not None and not _is_strength(strength):
        raise RequestError(f"strength must be a number above 0 and at most 1, not {strength!r:.40}", "strength")
    pairs = list(zip(_for_each("image", image, prompts), _for_each("mask_image", mask_image, prompts), strict=True))
    distinct = {(id(picture), id(mask)): (picture, mask) for picture, mask in pairs}
    made = {key: _edit(*pair, strength, buckets) for key, pair in distinct.items()}
    if len({edit.size for edit in made.values()}) > 1:
        raise RequestError("the images suit different sizes; give one width and height, or make several calls", "image")
    return [made[id(picture), id(mask)] for picture, mask in pairs]


def _is_strength(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Real) and value <= 1 and not value <= 0


def _for_each(argument: str, value: Any, prompts: int) -> list[Any]:
    several = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 4)
    values = list(value) if several else [value]
    if len(values) not in (1, prompts):
        raise RequestError(
            f"{argument} has {len(values)} pictures for {prompts} prompts; give one, or one a prompt", argument
        )
    return values * (prompts // len(values))


def _edit(image: Any, mask_image: Any, strength: Any, buckets: Sequence[Size]) -> Edit:
    strength = float(strength or default_strength(masked=mask_image is not None))
    picture = pictures.flattened(pictures.read(image, "image"))
    size = nearest_bucket(picture.size, buckets)
    pixels = np.asarray(ImageOps.fit(picture, size, Image.Resampling.LANCZOS))
    if mask_image is None:
        return Edit(pixels, None, strength)
    grey = mask_kinds.repainted(pictures.read(mask_image, "mask_image"))
    mask = np.asarray(_over(grey, picture.size, size)) >= 128
    if not mask.any():
        lost = np.asarray(grey).max() >= 128
        raise RequestError(
            "the mask frees nothing: "
            + (
                "what it marks is cropped off or vanishes at {}x{}; mark more, or choose another size".format(*size)
                if lost
                else "none of it is white; paint white (255) where the picture should change"
            ),
            "mask_image",
        )
    return Edit(pixels, mask, strength)


def _over(mask: Image.Image, picture: Size, size: Size) -> Image.Image:
    """Stretched over the picture and cropped with it. One of the result's size was drawn on a result."""
    scale = max(size[0] / picture[0], size[1] / picture[1])
    across, down = (max(0, 1 - own / (scale * whole)) / 2 for own, whole in zip(size, picture, strict=True))
    if mask.size == size:
        if across + down > 0.05:
            raise RequestError(
                "the mask has the result's size, and the image another shape, so it could lie over either; "
                "give it the image's size, or crop the image first",
                "mask_image",
            )
        return mask
    box = (across * mask.width, down * mask.height, (1 - across) * mask.width, (1 - down) * mask.height)
    return mask.resize(size, Image.Resampling.BILINEAR, box)
