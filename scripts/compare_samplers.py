"""Plots each sampler's distance from a converged solution against its evaluations, on a demo bundle."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from scripts.demo.pictures import SCENES
from tsubu_runtime import Pipeline

STEPS = {
    "heun": (4, 6, 8, 11, 14, 20, 28, 40),
    "multistep": (6, 10, 14, 20, 24, 28, 32, 36, 40, 44, 48, 55, 80),
    "euler": (6, 10, 14, 20, 28, 40, 55, 80, 160, 250),
}
DEFAULT = ("heun", 28)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()

    costs: dict[tuple[str, int], int] = {}
    with Pipeline(options.bundle, "cpu") as pipe:  # FP32, so that only the sampler differs

        def latents(sampler: str, steps: int) -> np.ndarray:
            captions = [scene.caption for scene in SCENES]
            output = pipe(
                captions, sampler=sampler, num_inference_steps=steps, seed=0, tolerance=0, output_type="latent"
            )
            costs[sampler, steps] = output.evaluations[0]
            return output.images.reshape(len(captions), -1)

        converged = latents("heun", pipe.manifest.limits.max_steps)
        distances = {
            (name, steps): np.linalg.norm(latents(name, steps) - converged, axis=1) / np.linalg.norm(converged, axis=1)
            for name, counts in STEPS.items()
            for steps in counts
        }

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, counts in STEPS.items():
        evaluations = [costs[name, steps] for steps in counts]
        means = [distances[name, steps].mean() for steps in counts]
        axes.loglog(evaluations, means, marker="o", markersize=4, label=name)
        for steps, cost, mean in zip(counts, evaluations, means, strict=True):
            worst = distances[name, steps].max()
            print(f"{name:10} {steps:4} steps {cost:4} evaluations  mean {mean:.5f}  worst {worst:.5f}")
    axes.axhline(distances[DEFAULT].mean(), color="grey", linestyle=":", label="the default: heun, 28 steps")
    axes.set(xlabel="network evaluations", ylabel="mean relative distance of the final latent")
    axes.set_title("Distance from 250 Heun steps (demo model, CFG 4)")
    axes.legend()
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
