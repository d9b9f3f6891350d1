"""Train the demo model on drawn shapes and write it as a release."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scripts import release_files as files
from scripts.demo import autoencoder, captions, denoiser
from scripts.demo.autoencoder import BUCKETS
from scripts.demo.pictures import SCENES

PICTURES_PER_SCENE = 64  # in each bucket
SPREAD = 0.5  # less variety of size and place than the VAE sees: the DiT learns clean outlines much sooner


def cached(path: Path, make: Callable[[], dict]) -> dict:
    if not path.exists():
        unfinished = path.with_suffix(".part")
        torch.save(make(), unfinished)
        unfinished.replace(path)
    return torch.load(path)


@torch.no_grad()
def encode_pictures(vae: files.Vae, seed: int) -> dict[files.Size, Tensor]:
    """For each bucket, the latents [scene, picture, 32, h, w] of freshly drawn pictures."""
    rng = np.random.default_rng(seed)
    batches = np.arange(len(SCENES)).repeat(PICTURES_PER_SCENE).reshape(-1, 4).tolist()
    latents = {}
    for size in BUCKETS:
        encoded = [autoencoder.encode(vae, autoencoder.draw_batch(batch, size, rng, SPREAD)) for batch in batches]
        latents[size] = torch.cat(encoded).unflatten(0, (len(SCENES), -1))
    return latents


def train_demo(out: Path, work: Path, vae_steps: int, dit_steps: int, seed: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    vae = autoencoder.new_vae()
    vae_key = f"{seed}-{vae_steps}"
    vae.load_state_dict(cached(work / f"vae-{vae_key}.pt", lambda: autoencoder.train_vae(vae_steps, seed).state_dict()))
    raw = cached(work / f"latents-{vae_key}.pt", partial(encode_pictures, vae, seed + 1))
    std, offset = torch.std_mean(raw[BUCKETS[0]].flatten(0, 1), dim=(0, 2, 3), keepdim=True)
    latents = {size: (each - offset) / std for size, each in raw.items()}
    mean = torch.stack([each.mean((0, 1, 3, 4)) for each in latents.values()]).mean(0)
    hidden, valid = captions.make_encoder(out, seed + 2)
    train = partial(denoiser.train_dit, latents, mean, hidden, valid, dit_steps, seed + 3)
    weights = cached(work / f"dit-{vae_key}-{dit_steps}.pt", train)

    files.write_vae(out, vae, offset.flatten(), std.flatten())
    files.write_snapshot(out, "demo", dit_steps, denoiser.SPEC, weights, mean, BUCKETS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the release's folder")
    parser.add_argument("--work", type=Path, default=Path("build/demo"), help="keeps the finished phases")
    parser.add_argument("--vae-steps", type=int, default=4000)
    parser.add_argument("--dit-steps", type=int, default=6400)
    parser.add_argument("--seed", type=int, default=0)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    train_demo(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
