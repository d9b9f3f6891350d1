"""Score a demo release with the pixel test, through the PyTorch reference at 28 Heun steps and CFG 4."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from scripts.demo.pictures import SCENES, colours_right, read_scene
from scripts.release_files import Size
from tsubu_export.proof.pictures import Scene
from tsubu_export.reference import recipe
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime import Job
from tsubu_runtime.bundle.tokenizer import Prompt
from tsubu_runtime.request.framing import Framing


@torch.no_grad()
def generate(models: Models, scenes: tuple[Scene, ...], size: Size, seed: int) -> np.ndarray:
    """Uint8 [scene, height, width, 3]. Picture i uses `seed + i`."""
    empty, *prompts = (Prompt(text, tuple(models.tokenize(text)), 0) for text in ["", *(s.caption for s in scenes)])
    jobs = [Job(prompt, empty, Framing(*size, *size), 28, "heun", 4.0, seed + i) for i, prompt in enumerate(prompts)]
    pixels = torch.cat([models.decode(batch) for batch in recipe.sample(models, jobs).split(6)])
    return (255 * pixels.clamp(0, 1)).round().byte().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", help="a release's folder; the default is the packaged demo")
    parser.add_argument("--sheets", type=Path, default=Path("build/demo"), help="where the pictures go")
    parser.add_argument("--seed", type=int, default=10_000)
    arguments = parser.parse_args()
    models = Models(open_release(ReleaseOptions("demo", arguments.source)))
    arguments.sheets.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(models.release.buckets):
        pictures = generate(models, SCENES, size, arguments.seed + index * len(SCENES))
        colours = sum(map(colours_right, pictures, SCENES))
        whole = sum(read_scene(picture) == scene for picture, scene in zip(pictures, SCENES, strict=True))
        sheet = arguments.sheets / "sheet-{}x{}.png".format(*size)
        Image.fromarray(np.vstack([np.hstack(list(row)) for row in np.split(pictures, 9)])).save(sheet)
        print(f"{sheet}: of {len(SCENES)}, {colours} have the right colours and {whole} the right shape too")


if __name__ == "__main__":
    main()
