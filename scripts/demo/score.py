"""Score a demo bundle with the pixel test, on freely worded prompts that its training never saw."""

import argparse
import csv
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.demo.pictures import colours_right, read_scene
from tsubu_export.proof.pictures import Scene
from tsubu_runtime import Pipeline


def free_prompts() -> dict[str, Scene]:
    """Each with what it says. They are model-written and model-labelled, with no sight of `wording`."""
    with Path(__file__).with_name("prompts.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    return {row["prompt"]: Scene(*(row[part] or None for part in ("colour", "shape", "background"))) for row in rows}


def score(pictures: Iterable[np.ndarray], scenes: Iterable[Scene]) -> tuple[list[bool], list[bool]]:
    """Whether the colours are right, for each prompt that names one; and the shape likewise."""
    pairs = list(zip(pictures, scenes, strict=True))
    colours = [colours_right(picture, said) for picture, said in pairs if said.colour or said.background]
    return colours, [read_scene(picture).shape == said.shape for picture, said in pairs if said.shape]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--sheets", type=Path, default=Path("build/demo"), help="where the pictures go")
    parser.add_argument("--seed", type=int, default=10_000)
    arguments, prompts = parser.parse_args(), free_prompts()
    arguments.sheets.mkdir(parents=True, exist_ok=True)
    with Pipeline(arguments.bundle) as pipe:
        for index, (width, height) in enumerate(pipe.plan.sizes):
            seed = arguments.seed + index * len(prompts)
            pictures = [np.asarray(each) for each in pipe(list(prompts), width=width, height=height, seed=seed).images]
            colours, shapes = score(pictures, prompts.values())
            sheet = arguments.sheets / f"sheet-{width}x{height}.png"
            rows = [np.hstack(row) for row in batched(pictures, 15)]
            Image.fromarray(np.vstack(rows)).save(sheet)
            print(f"{sheet}: colours {sum(colours)} of {len(colours)}, shapes {sum(shapes)} of {len(shapes)}")


if __name__ == "__main__":
    main()
