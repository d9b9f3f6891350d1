"""Each contender lives in a process of its own, so that its memory and cold start are its own."""

import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from tsubu_runtime import BackendError, Pipeline
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.request.jobs import Planner

type Call = dict[str, Any]
type Made = tuple[np.ndarray, dict[str, float], list[int]]
"""Pixels, the seconds of each stage, and each image's evaluations."""


@dataclass(frozen=True)
class Setup:
    bundle: str | Path
    backend: str
    device: str
    moved: dict[str, Any]
    """Overrides of the release's recorded place."""


@dataclass(frozen=True)
class Sample:
    pixels: np.ndarray = field(repr=False)
    seconds: float
    stages: dict[str, float]
    evaluations: list[int]
    peak_bytes: int
    first_step: float | None = None


def peak_bytes(process: psutil.Process) -> int:
    """The high-water mark of resident memory. (`getrusage` would count the parent's as well.)"""
    with suppress(OSError, psutil.Error):
        if sys.platform == "linux":
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            return int(found[1]) * 1024 if found else 0
        memory = process.memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return 0


_loaded: dict[str, Callable[[Call], Made]] = {}


def _load(name: str, setup: Setup) -> Callable[[Call], Made]:
    bundle = Bundle(setup.bundle)
    if name == "pipeline":
        pipe = Pipeline(bundle, setup.backend)

        def generate(call: Call) -> Made:
            output = pipe.run(pipe.plan(**call), "np")
            return output.images, output.timings, output.evaluations

        return generate
    from tsubu_export.bench import peers
    from tsubu_export.bundling import provenance

    kind = {"card": peers.Card, "expert": peers.Expert, "exact": peers.Exact}[name]
    peer, plan = kind(provenance.reopen(bundle, **setup.moved), setup.device), Planner(bundle)
    return lambda call: (*peer(plan(**call)), [2 * call["num_inference_steps"] - 2] * len(call["prompt"]))


def _work(name: str, setup: Setup, call: Call) -> Sample:
    if name not in _loaded:
        _loaded[name] = _load(name, setup)
    start = time.perf_counter()
    pixels, stages, evaluations = _loaded[name](call)
    return Sample(pixels, time.perf_counter() - start, stages, evaluations, peak_bytes(psutil.Process()))


class Resident:
    """`Pipeline` or a PyTorch peer, which stays loaded between calls."""

    def __init__(self, name: str, setup: Setup) -> None:
        self._name, self._setup = name, setup
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __call__(self, call: Call) -> Sample:
        return self._pool.submit(_work, self._name, self._setup, call).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Command:
    """`tsubu-run`, timed from its start to its exit."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def __call__(self, call: Call) -> Sample:
        with tempfile.TemporaryDirectory() as scratch:
            prompts = Path(scratch, "prompts.txt")
            prompts.write_text("\n".join(call["prompt"]), encoding="utf-8")
            options = {
                "engines": self._setup.bundle,
                "backend": self._setup.backend,
                "prompts-file": prompts,
                "negative-prompt": call["negative_prompt"],
                "size": f"{call['width']}x{call['height']}",
                "steps": call["num_inference_steps"],
                "seed": call["seed"],
                "output": scratch,
            } | ({} if call["tolerance"] is None else {"tolerance": call["tolerance"]})
            command = [sys.executable, "-m", "tsubu_runtime", "-v", *(f"--{k}={v}" for k, v in options.items())]
            start, first_step, peak, lines = time.perf_counter(), None, 0, []
            with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
                for line in process.stdout:
                    if first_step is None and line.startswith("step "):
                        first_step = time.perf_counter() - start
                    peak = max(peak, peak_bytes(process))
                    lines.append(line.strip())
            seconds = time.perf_counter() - start
            if process.returncode:
                raise BackendError(f"tsubu-run failed: {' '.join(lines[-1:])}")
            pixels = np.stack([np.asarray(Image.open(line)) for line in lines if line.endswith(".png")]) / 255
        stages: dict[str, float] = {}
        for stage, value in re.findall(r"(encoder|conditioner|step|decoder) ([\d.]+) s", "\n".join(lines)):
            stages[stage] = stages.get(stage, 0) + float(value)
        counts = re.findall(r"\d+", " ".join(line.partition("; evaluations")[2] for line in lines))
        return Sample(pixels, seconds, stages, list(map(int, counts)), peak, first_step)
