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
from scripts.demo import autoencoder, denoiser, words
from scripts.demo.autoencoder import BUCKETS
from scripts.demo.pictures import SCENES
from scripts.demo.reader import Reader, new_tokenizer, train_encoder
from tsubu_export.proof.pictures import DEMO_SPREAD, Scene, draw

PICTURES_PER_SCENE = 96  # in each bucket
VARIED = 0.4  # a spread of size and place, where the VAE sees 1


def cached(path: Path, make: Callable[[], dict]) -> dict:
    if not path.exists():
        unfinished = path.with_suffix(".part")
        torch.save(make(), unfinished)
        unfinished.replace(path)
    return torch.load(path)


@torch.no_grad()
def encode_pictures(vae: files.Vae, spread: float, seed: int) -> dict[files.Size, Tensor]:
    """For each bucket, the latents [scene, picture, 32, h, w] of freshly drawn pictures."""
    rng = np.random.default_rng(seed)

    def encode(scene: Scene, size: files.Size) -> Tensor:
        pictures = autoencoder.as_batch([draw(scene, *size, rng, spread) for _ in range(PICTURES_PER_SCENE)])
        return torch.cat([autoencoder.encode(vae, batch) for batch in pictures.split(4)])

    return {size: torch.stack([encode(scene, size) for scene in SCENES]) for size in BUCKETS}


def train_demo(out: Path, work: Path, vae_steps: int, encoder_steps: int, dit_steps: int, seed: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    vae, key = autoencoder.new_vae(), f"{seed}-{vae_steps}"
    vae.load_state_dict(cached(work / f"vae-{key}.pt", lambda: autoencoder.train_vae(vae_steps, seed).state_dict()))
    raw = [
        cached(work / f"latents-{key}-{spread}.pt", partial(encode_pictures, vae, spread, seed + 1))
        for spread in (VARIED, DEMO_SPREAD)
    ]
    std, offset = torch.std_mean(raw[0][BUCKETS[0]].flatten(0, 1), dim=(0, 2, 3), keepdim=True)
    varied, centred = ({size: (each - offset) / std for size, each in latents.items()} for latents in raw)
    mean = torch.stack([each.mean((0, 1, 3, 4)) for each in varied.values()]).mean(0)
    reader = Reader(
        cached(work / f"encoder-{seed}-{encoder_steps}.pt", partial(train_encoder, encoder_steps, seed + 2))
    )
    lessons, key = denoiser.Lessons(varied, centred, mean, reader), f"{key}-{encoder_steps}-{dit_steps}"
    rough = cached(work / f"dit-{key}.pt", partial(denoiser.train_dit, lessons, dit_steps, seed + 3))
    weights = cached(work / f"polished-{key}.pt", partial(denoiser.polish_dit, rough, lessons, dit_steps, seed + 4))

    files.write_encoder(out, reader.encoder.config, reader.encoder.state_dict(), new_tokenizer())  # with no padding set
    files.write_vae(out, vae, offset.flatten(), std.flatten())
    files.write_snapshot(out, "demo", dit_steps, denoiser.SPEC, weights, mean, BUCKETS, prompt_guide=words.GUIDE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the release's folder")
    parser.add_argument("--work", type=Path, default=Path("build/demo"), help="keeps the finished phases")
    parser.add_argument("--vae-steps", type=int, default=7000)
    parser.add_argument("--encoder-steps", type=int, default=3000)
    parser.add_argument("--dit-steps", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    train_demo(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
