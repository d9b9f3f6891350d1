"""Image to image and inpainting, for one picture at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tsubu_export.reference.inputs import PIXELS_PER_LATENT, Edit
from tsubu_export.reference.models import Models
from tsubu_export.reference.sampler import Kept

_FEATHER = 4  # pixels


def beginning(models: Models, edit: Edit, noise: Tensor, steps: int, bf16: bool) -> tuple[Tensor, int, Kept | None]:
    """The state to start from, its step, and the cells that stay."""
    source = models.encode_pixels(torch.tensor(edit.pixels, device=noise.device)[None] / 255, bf16)
    first_step = steps - max(1, math.floor(steps * edit.strength))
    state = (1 - first_step / steps) * noise + first_step / steps * source
    if edit.mask is None:
        return state, first_step, None
    free = F.max_pool2d(torch.tensor(edit.mask, device=noise.device).float()[None], PIXELS_PER_LATENT)
    return state, first_step, Kept(free == 0, source - noise)


def paste(decoded: Tensor, edit: Edit | None) -> Tensor:
    """[1, H, W, 3] into the edit's picture. A pixel's share grows with the widest square around it inside the mask."""
    if edit is None or edit.mask is None:
        return decoded
    outside = torch.tensor(~edit.mask).float()[None]
    inside = [1 - F.max_pool2d(outside, 2 * reach + 1, stride=1, padding=reach) for reach in range(_FEATHER)]
    return torch.lerp(torch.tensor(edit.pixels) / 255, decoded, torch.stack(inside).mean(0)[..., None])
