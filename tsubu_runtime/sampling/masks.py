"""What an inpainting mask means for the latent, and for the finished picture."""

import numpy as np

from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.request.edits import Edit

_CELL = PATCH // 2
_FEATHER = 4
"""Pixels from the mask's edge, inwards, at which the new picture has its full share."""


def kept_cells(edit: Edit | None, shape: tuple[int, int, int]) -> np.ndarray:
    """In the latent's shape: 1 in each cell that has no pixel to repaint."""
    if edit is None or edit.mask is None:
        return np.zeros(shape, np.float32)
    free = edit.mask.reshape(shape[1], _CELL, shape[2], _CELL).any((1, 3))
    return np.broadcast_to(~free, shape).astype(np.float32)


def paste(pixels: np.ndarray, edit: Edit | None) -> np.ndarray:
    """The decoder's pixels inside the mask, and exactly the input's outside it."""
    if edit is None or edit.mask is None:
        return pixels
    inside, share = edit.mask, np.zeros(edit.mask.shape, np.float32)
    for _ in range(_FEATHER):
        share += inside / np.float32(_FEATHER)
        inside = _eroded(inside)
    before = edit.pixels / np.float32(255)
    return before * (1 - share[..., None]) + pixels * share[..., None]


def _eroded(inside: np.ndarray) -> np.ndarray:
    """By one pixel in all eight directions. The picture's border is no edge."""
    padded = np.pad(inside, 1, constant_values=True)
    rows = padded[:-2] & padded[1:-1] & padded[2:]
    return rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
