"""Training of the demo's VAE."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scripts import release_files as files
from scripts.demo.optimise import optimise
from scripts.demo.pictures import SCENES
from tsubu_export.proof.pictures import draw

BUCKETS = files.with_transposes((128, 128), (160, 96))
CROP = 64
CROP_SHARE = 0.6  # of the steps; whole pictures come last, as norms and attention see them differently
LATENT_NOISE = 0.4


def draw_batch(scenes: Sequence[int], size: files.Size, rng: np.random.Generator, spread: float = 1) -> Tensor:
    """[B, 3, height, width] in [-1, 1], for indices into SCENES."""
    pictures = np.stack([draw(SCENES[index], *size, rng, spread) for index in scenes])
    return torch.from_numpy(2 * pictures - 1).float().permute(0, 3, 1, 2)


def random_crops(pictures: Tensor, rng: np.random.Generator) -> Tensor:
    corners = rng.integers(np.array(pictures.shape[2:]) - CROP + 1, size=(len(pictures), 2))
    crops = [each[:, y : y + CROP, x : x + CROP] for each, (y, x) in zip(pictures, corners, strict=True)]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def encode(vae: files.Vae, pictures: Tensor) -> Tensor:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return vae.encode(pictures).latent_dist.mean.float()


def new_vae() -> files.Vae:
    return files.make_vae((16, 16, 16, 32, 32), layers=1, groups=2).to(memory_format=torch.channels_last)


def train_vae(steps: int, seed: int) -> files.Vae:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    vae = new_vae()

    def loss_at(step: int) -> Tensor:
        cropped = step < CROP_SHARE * steps
        scenes = rng.integers(len(SCENES), size=8 if cropped else 4).tolist()
        pictures = draw_batch(scenes, BUCKETS[step % len(BUCKETS)], rng)
        if cropped:
            pictures = random_crops(pictures, rng)
        latent = encode(vae, pictures)
        # Noise against a fixed power stands in for the KL term, and keeps every channel in use. With the
        # gain, it also teaches the decoder to forgive the sampler's errors and the overshoot of guidance.
        power = latent.square().mean()
        noise, gain = torch.rand(2, len(latent), 1, 1, 1)
        disturbed = (latent + LATENT_NOISE * noise * power.sqrt() * torch.randn_like(latent)) * (0.9 + 0.4 * gain)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            decoded = vae.decode(disturbed).sample.float()
        return F.l1_loss(decoded, pictures) + 2 * F.mse_loss(decoded, pictures) + 0.01 * power.log().square()

    for _ in optimise(vae, loss_at, steps, rate=4e-3):
        pass
    with torch.no_grad():  # the posterior's log-variance, which training doesn't use, becomes the mean noise level
        vae.quant_conv.weight[files.CHANNELS :] = 0
        vae.quant_conv.bias[files.CHANNELS :] = 2 * math.log(LATENT_NOISE / 2)
    return vae
