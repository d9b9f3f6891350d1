"""Times the VAE's encoder beside compiled PyTorch, and what previews add to a picture, on the processor."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config

from tsubu_export.bundling import provenance
from tsubu_export.verify.collage import collage
from tsubu_runtime import Pipeline, Preview
from tsubu_runtime.bundle.folder import Bundle

PROMPT = "a red fox in the snow"


def timed(work: Callable[[], object]) -> float:
    time.sleep(0.3)  # for the last contender's threads to stop spinning
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.inference_mode()
def time_encoder(bundle: Bundle, pipe: Pipeline, rounds: int) -> None:
    """The peer is as in `bench`: BF16, channels last, and compiled for one shape with frozen, prepacked weights."""
    models, picture = provenance.reopen(bundle), collage(pipe.plan.sizes[0], 0)
    torch._inductor.config.freezing = True
    models.bf16_vae_encoder.to(memory_format=torch.channels_last)
    compiled = torch.compile(lambda pixels: models.encode_pixels(pixels, bf16=True), dynamic=False)
    pairs = []
    for _ in range(1 + rounds):
        theirs = timed(lambda: compiled(torch.from_numpy(picture)[None] / 255))
        time.sleep(0.3)
        pairs.append((pipe(PROMPT, image=picture, strength=0.01, output_type="latent").timings["vae_encoder"], theirs))
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    ratio = statistics.median(peer / own for own, peer in pairs[1:])
    print(f"The VAE's encoder: {ours:.3f} s against {theirs:.3f} s, {ratio:.2f} times as fast")


def time_previews(pipe: Pipeline, rounds: int) -> None:
    """Their cost is far below the machine's drift, so it is also timed by itself."""
    spent: list[float] = []

    def look(preview: Preview) -> None:
        start = time.perf_counter()
        preview.image.load()
        spent.append(time.perf_counter() - start)

    pipe(PROMPT, num_inference_steps=2)
    pairs = [[timed(partial(pipe, PROMPT, seed=seed, on_preview=f)) for f in (None, look)] for seed in range(rounds)]
    plain, ratio = statistics.median(pair[0] for pair in pairs), statistics.median(b / a for a, b in pairs)
    share = sum(spent) / rounds / plain
    print(f"A preview at each step: {ratio - 1:+.1%} on {plain:.2f} s; its images take {share:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    with Pipeline(bundle, "openvino") as pipe:
        time_previews(pipe, options.rounds)
        time_encoder(bundle, pipe, options.rounds)


if __name__ == "__main__":
    main()
