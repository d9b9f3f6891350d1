"""Stand-ins for photographs: shapes of every size that cover each other, which gives much the same statistics."""

import numpy as np
from PIL import Image, ImageDraw

from tsubu_runtime.bundle.manifest import Size

_SHAPES = 40


def collage(size: Size, seed: int) -> np.ndarray:
    """Uint8 [height, width, 3]."""
    dice, picture = np.random.default_rng(seed), Image.new("RGB", size)
    draw, longest = ImageDraw.Draw(picture), max(size)
    for radius in [2 * longest, *sorted(longest / 2 * dice.uniform(0.15, 1, _SHAPES) ** 2, reverse=True)]:
        grey, tint = dice.uniform(0, 255), dice.normal(0, 70, 3)
        centre, corners, turn = dice.uniform(0, size).tolist(), int(dice.choice([3, 4, 32])), dice.uniform(0, 360)
        draw.regular_polygon((*centre, radius), corners, turn, tuple((grey + tint).clip(0, 255).astype(int).tolist()))
    return np.array(picture)
