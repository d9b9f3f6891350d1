"""A release's PyTorch model, with what it takes to fine-tune it. `build --weights` and `--lora` read the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tsubu_export.model.dit import DiT
from tsubu_export.proof.verdict import proven
from tsubu_export.reference import recipe, sampler
from tsubu_export.reference.inputs import PIXELS_PER_LATENT, micro_scalars
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime.request.framing import Framing


class TorchModel:
    """The text encoder and the VAE come frozen, and stay on the processor."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self.buckets = models.release.buckets
        """(width, height) of the sizes that it was trained at."""
        self.dit: DiT = models.dit.requires_grad_(True)
        """FP32, in the model card's layout. PEFT can wrap it in place."""
        self.vae = models.vae
        """Diffusers' `AutoencoderKL`."""

    @torch.no_grad()
    def encode_text(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Hidden states [B, L, width], and which of the tokens [B, L] are no padding."""
        return recipe.encode_prompts(self._models, prompts, bf16=False)

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image.Image]) -> Tensor:
        """Normalised latents [B, 32, H/16, W/16] of pictures that have one bucket's size."""
        each = (torch.tensor(np.asarray(image.convert("RGB")))[None] / 255 for image in images)
        return torch.cat([*map(self._models.encode_pixels, each)])

    def decode(self, latents: Tensor) -> Tensor:
        """[B, H, W, 3], scaled to [0, 1] but not clamped."""
        return self._models.decode(latents)

    def loss(self, latents: Tensor, hidden: Tensor, valid: Tensor, time: Tensor) -> Tensor:
        """The card's velocity error, with fresh noise, for uncropped pictures. `time` [B] is 0 at pure noise."""
        models, noise, moment = self._models, torch.randn_like(latents), time.view(-1, 1, 1, 1)
        size = latents.shape[3] * PIXELS_PER_LATENT, latents.shape[2] * PIXELS_PER_LATENT
        scalars = micro_scalars(Framing(*size, *size, rounding=models.size_rounding)).to(latents.device)
        state, mean = noise.lerp(latents, moment), models.boundary_mean.to(latents.device).view(-1, 1, 1)
        residual = self.dit(state, time, hidden, valid, scalars.expand(len(latents), -1))
        return F.mse_loss(sampler.velocity(state, moment, residual.float(), mean), latents - noise)


def load_model(model: str = "small", **options: Any) -> TorchModel:
    """Opens and proves a release as `build` does. `options` are the fields of `ReleaseOptions`."""
    return TorchModel(Models(proven(open_release(ReleaseOptions(model, **options)))))
