"""Times libtsubu against Python on the `cpu` back end. After cpp/check: python -m tests.native.speed BUNDLE"""

import argparse
import statistics
import tempfile
import time

import numpy as np

from tests.native.support import Driver, offer_pythons_onnxruntime, pixels
from tsubu_runtime import Pipeline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    arguments = {"prompt": "a red fox sitting in the snow", "seed": 1, "num_inference_steps": options.steps}

    with (
        tempfile.TemporaryDirectory() as folder,
        Pipeline(options.bundle, "cpu") as pipe,
        Driver("release", LD_LIBRARY_PATH=offer_pythons_onnxruntime(folder)) as same_library,
        Driver("release") as as_installed,
    ):
        # A native time includes the trip through the driver's pipe.
        runs = {"Python": lambda: np.asarray(pipe(**arguments).images[0])}
        for driver in (same_library, as_installed):
            fingerprint = driver.open(options.bundle, threads=0)["fingerprint"][0].decode()
            runs[f"libtsubu, {fingerprint}"] = lambda driver=driver: pixels(driver.generate(**arguments))[0]
        pictures = {name: run().astype(int) for name, run in runs.items()}
        names, seconds = list(runs), {name: [] for name in runs}
        for turn in range(options.rounds):
            for name in np.roll(names, turn):
                start = time.perf_counter()
                runs[name]()
                seconds[name].append(time.perf_counter() - start)

    for name, times in seconds.items():
        ratio = statistics.median(np.divide(times, seconds["Python"]))
        levels = np.abs(pictures[name] - pictures["Python"]).max()
        print(
            f"{name}: median {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), "
            f"{ratio:.3f} of Python's time in the same round, at most {levels} levels from its picture"
        )


if __name__ == "__main__":
    main()
