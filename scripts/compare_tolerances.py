"""Prints what each tolerance costs a demo bundle's pictures, and saves in evaluations, as a Markdown table."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from scripts.demo.pictures import SCENES
from tsubu_runtime import Pipeline

CASES: dict[str, dict[str, Any]] = {
    "128x128, 28 steps, guidance 4": {},
    "160x96": {"width": 160, "height": 96},
    "96x160": {"width": 96, "height": 160},
    "12 steps": {"num_inference_steps": 12},
    "50 steps": {"num_inference_steps": 50},
    "Guidance 1.5": {"guidance_scale": 1.5},
    "Guidance 8": {"guidance_scale": 8},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("tolerances", type=float, nargs="+")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    shared: dict[str, Any] = {"prompt": [scene.caption for scene in SCENES], "seed": 0, "output_type": "np"}
    print("| Case |", " | ".join(f"Tolerance {value:g}" for value in options.tolerances), "|")
    print("|---" * (1 + len(options.tolerances)) + "|")
    with (
        Pipeline(options.bundle, "cpu", options.threads) as exact,
        Pipeline(options.bundle, options.backend, options.threads) as pipe,
    ):
        for name, case in CASES.items():
            wanted, cells = exact(**shared, **case, tolerance=0).images, []
            for tolerance in options.tolerances:
                output = pipe(**shared, **case, tolerance=tolerance)
                psnr = -10 * np.log10(np.square(output.images - wanted).mean((1, 2, 3)) + 1e-12)
                cells.append(f"{np.mean(output.evaluations):.1f}: {np.median(psnr):.1f} ({psnr.min():.1f})")
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
