"""Times tsubu-generate against tsubu-run, start to exit. After cpp/setup: python -m tests.native.speed BUNDLE"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.native.support import PREFIX, offer_pythons_onnxruntime, offer_pythons_openvino

PROMPT = "a red fox sitting in the snow"


class Run(NamedTuple):
    wall: float
    processor: float
    gibibytes: float
    evaluations: int
    picture: np.ndarray


def measure(command, env):
    start = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    if status:
        sys.exit(said)
    evaluations = "".join(re.search(r"evaluations (\d+)|(\d+) evaluations", said).groups(""))
    with Image.open(command[-1]) as image:
        picture = np.asarray(image, int)
    Path(command[-1]).unlink()
    return Run(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, int(evaluations), picture)


def report(name, runs, baseline):
    def figure(field):
        ours, theirs = ([getattr(run, field) for run in each] for each in (runs, baseline))
        return (
            f"{field} {statistics.median(ours):.2f} s ({min(ours):.2f} to {max(ours):.2f}), "
            f"{statistics.median(np.divide(ours, theirs)):.3f} of tsubu-run's in the same round"
        )

    levels = np.abs(runs[0].picture - baseline[0].picture).max()
    print(name, figure("wall"), figure("processor"), sep="\n  ")
    print(f"  {runs[0].evaluations} evaluations, {runs[0].gibibytes:.2f} GiB, at most {levels} levels from its picture")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--steps", default="28")
    parser.add_argument("--tolerance")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    shared = [PROMPT, "--backend", options.backend, "--steps", options.steps, "--seed", "1"]
    shared += ["--tolerance", options.tolerance] if options.tolerance else []

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "picture.png")
        python = [sys.executable, "-m", "tsubu_runtime", "--engines", options.bundle, *shared, "-v", "-o", out]
        native = [PREFIX / "bin/tsubu-generate", options.bundle, *shared, out]
        offer_pythons_onnxruntime(folder)
        commands = {
            "tsubu-run": (python, {}),
            "tsubu-generate, as installed": (native, {}),
            "tsubu-generate, with Python's libraries": (native, {"LD_LIBRARY_PATH": offer_pythons_openvino(folder)}),
        }
        for command in commands.values():  # the first-load check, and the caches
            measure(*command)
        runs = {name: [] for name in commands}
        for turn in range(options.rounds):
            for name in np.roll(list(commands), turn):
                runs[name].append(measure(*commands[name]))
    for name in runs:
        report(name, runs[name], runs["tsubu-run"])


if __name__ == "__main__":
    main()
