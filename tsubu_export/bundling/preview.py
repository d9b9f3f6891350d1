"""Fits the linear map from a latent cell to its colours, on the release's own VAE."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tsubu_export.proof.pictures import COLOURS, SHAPES, Scene, draw
from tsubu_export.reference.models import Models
from tsubu_export.verify.collage import collage

_PIXELS_PER_CELL = 4
_SIDE, _COLLAGES = 128, 12
_RIDGE = 0.01
"""Against latents of unit variance. It keeps a direction that no picture has from being magnified."""
_GOOD_ERROR = 1e-2
"""A picture counts for less as the VAE gives it back with more than this mean square error: it is then unlike any
that the model was trained on."""


@torch.no_grad()
def fit_preview(models: Models) -> Tensor:
    """[channels + 1, 4, 4, 3]: what each channel adds to a cell's 4x4 colours, and then the colours at zero."""
    cells, colours, shares = (
        torch.cat(part).double() for part in zip(*(_examples(models, p) for p in _pictures()), strict=True)
    )
    shares /= shares.sum()
    middle = (shares * cells).sum(0)
    weighted = (shares * (cells - middle)).T
    weights = torch.linalg.solve(weighted @ (cells - middle) + _RIDGE * torch.eye(len(middle)), weighted @ colours)
    at_zero = (shares * colours).sum(0) - middle @ weights
    return torch.cat([weights, at_zero[None]]).float().view(-1, _PIXELS_PER_CELL, _PIXELS_PER_CELL, 3)


def _pictures() -> list[np.ndarray]:
    """Collages, and each plain colour twice as a shape and twice as a background."""
    names, dice = list(COLOURS), np.random.default_rng(0)
    scenes = [
        Scene(name, SHAPES[(i + apart) % 3], names[i - apart]) for i, name in enumerate(names) for apart in (1, 2)
    ]
    collages = [collage((_SIDE, _SIDE), seed) / np.float32(255) for seed in range(_COLLAGES)]
    return collages + [draw(scene, _SIDE, _SIDE, dice) for scene in scenes]


def _examples(models: Models, picture: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell: its latent, the colours that the decoder gives it, and how much it counts."""
    pixels = torch.from_numpy(picture).float()[None]
    latent = models.encode_pixels(pixels)
    decoded, side = models.decode(latent).clamp(0, 1), _PIXELS_PER_CELL
    small = F.avg_pool2d(decoded.permute(0, 3, 1, 2), _SIDE // latent.shape[-1] // side)
    colours = small.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1).reshape(-1, side * side * 3)
    share = (F.mse_loss(decoded, pixels) + _GOOD_ERROR) ** -3
    return latent[0].flatten(1).T, colours, share.expand(len(colours), 1)
