"""The report's own measurements. Each prints a line of JSON for each result as soon as it has it."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from scripts.gpu_report.kernels import GPU_BACKENDS, PROMPT, profile
from tsubu_runtime import Pipeline
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.device import on_gpu

type Results = Iterator[dict[str, Any]]
DEMO_PROMPTS = ["a green circle on a blue background", "a red square on a white background"]
LEAST_PSNR = 25
"""Far below what rounding gives at any precision, and above what another picture does. `verify` is the strict check."""
_ROUNDS = 3


def pictures(folder: str, backend: str, stem: str) -> Results:
    """Beside the same bundle's FP32 graphs on the processor. It saves both, with the reference below."""
    with Pipeline(folder, backend) as pipe, Pipeline(folder, "cpu") as plain:
        first = plain(DEMO_PROMPTS[0], seed=0, num_inference_steps=4).images[0]
        mask = np.tri(first.height, first.width, dtype=bool)
        calls: dict[str, dict[str, Any]] = {
            "all evaluations": {"tolerance": 0},
            "error control": {},
            "edit": {"image": first},
            "masked edit": {"image": first, "mask_image": mask},
        }
        wrong = []
        for name, call in calls.items():
            found, again = (pipe(DEMO_PROMPTS, seed=1, output_type="np", **call) for _ in range(2))
            call["tolerance"] = 0
            wanted = plain(DEMO_PROMPTS, seed=1, output_type="np", **call)
            sheet = np.vstack([np.hstack(output.images) for output in (found, wanted)])
            Image.fromarray((sheet * 255).round().astype(np.uint8)).save(f"{stem}-{name.replace(' ', '-')}.png")
            psnr = round(-10 * float(np.log10(np.square(found.images - wanted.images).mean() + 1e-20)), 1)
            repeats = np.array_equal(found.images, again.images)
            yield {"call": name, "psnr": psnr, "evaluations": found.evaluations, "same_bits_twice": repeats}
            wrong += [name] * (psnr < LEAST_PSNR)
    if wrong:
        raise SystemExit(f"these pictures are under {LEAST_PSNR} dB from the processor's: {', '.join(wrong)}")


def speed(folder: str, backend: str, batch: str) -> Results:
    """Medians, from prompt to pixels. The driver counts the whole card's memory, so other programs must be still."""
    before, start = _used_memory(backend), time.perf_counter()
    with Pipeline(folder, backend) as pipe:
        yield {"seconds_to_load": time.perf_counter() - start}
        first = pipe(PROMPT, seed=0).images[0]
        yield {"seconds_to_first_picture": time.perf_counter() - start}
        calls: dict[str, dict[str, Any]] = {
            "all evaluations": {"tolerance": 0},
            "error control": {},
            "all that can be skipped": {"tolerance": 1},
            f"all evaluations, batch {batch}": {"tolerance": 0, "num_images_per_prompt": int(batch)},
            "edit": {"image": first},
        }
        for name, call in calls.items():
            seconds = []
            for seed in range(2 + _ROUNDS):  # the first compiles, and may grow the memory, so the second may record
                start = time.perf_counter()
                output = pipe(f"{PROMPT} {seed}", seed=seed, output_type="np", **call)
                seconds.append(time.perf_counter() - start)
            result = {"call": name, "seconds": statistics.median(seconds[2:]), "stages": output.timings}
            yield result | {"evaluations": max(output.evaluations), "gpu_bytes": _used_memory(backend) - before}


def _used_memory(backend: str) -> int:
    if backend not in GPU_BACKENDS:
        return 0
    with on_gpu():
        _, free, total = libraries.cuda_driver().cuMemGetInfo()
    return total - free


def try_rtx() -> str:
    """Asks TensorRT-RTX itself about this card. tsubu goes by its list of architectures, which lacks the H100."""
    trt = libraries.require("tensorrt_rtx", "rtx")
    logger = trt.Logger(trt.Logger.WARNING)
    with on_gpu():
        builder, runtime = trt.Builder(logger), trt.Runtime(logger)
        network, config = builder.create_network(), builder.create_builder_config()
        x = network.add_input("x", trt.float16, (64, 64))
        plain = trt.MatrixOperation.NONE
        network.mark_output(network.add_matrix_multiply(x, plain, x, plain).get_output(0))
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        plan = builder.build_serialized_network(network, config)
        engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
        accepted = engine is not None and engine.create_execution_context() is not None
    return "it compiles an engine for this card" if accepted else "it refuses this card; see the messages"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=("rtx", "pictures", "speed", "profile"))
    parser.add_argument("bundle", nargs="?")
    parser.add_argument("detail", nargs="?", help="where the pictures go, or the batch to time")
    parser.add_argument("--backend")
    arguments = parser.parse_intermixed_args()
    place = arguments.bundle, arguments.backend
    probes = {
        "rtx": lambda: [try_rtx()],
        "pictures": lambda: pictures(*place, arguments.detail),
        "speed": lambda: speed(*place, arguments.detail),
        "profile": lambda: [profile(*place)],
    }
    for result in probes[arguments.probe]():
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
