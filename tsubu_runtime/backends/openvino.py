"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tsubu_runtime import forks, libraries
from tsubu_runtime.backends import Arrays, Backend, Support
from tsubu_runtime.backends.openvino_step import Step, infer
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.cores import allowed_cores
from tsubu_runtime.failures import reporting
from tsubu_runtime.manifest import PATCH, STAGES, Stage, Target


class OpenVino(Backend):
    name = "openvino"

    @classmethod
    def detect(cls) -> Support:
        forks.require_own("OpenVINO")
        forks.note_start("OpenVINO")
        openvino = libraries.openvino()
        with _reporting("start"):
            core = openvino.Core()
            native = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            device = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        return Support(
            f"OpenVINO {openvino.__version__.split('-')[0]}", device, ("bf16", "fp32") if native else ("fp32",)
        )

    def __init__(self, bundle: Bundle, target: Target, threads: int | None = None) -> None:
        super().__init__(bundle, target, threads)
        self._bundle, self._target = bundle, target
        self._core = libraries.openvino().Core()
        self._core.set_property({"ENABLE_MMAP": False})  # the process dies when someone overwrites a mapped file
        # It then reads each weight through a new 8 MiB buffer. glibc reuses such blocks only after it has freed a
        # larger one (see M_MMAP_THRESHOLD in mallopt(3)), which spares Small over a million page faults.
        np.empty(2**24, np.uint8)
        with _reporting("load"), ThreadPoolExecutor(self.threads) as pool:
            self._stages = dict(zip(STAGES, pool.map(self._load, STAGES), strict=True))

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        if stage not in self._stages:
            self._stages[stage] = self._load(stage)
        with _reporting(f"run the {stage}"):
            try:
                return self._stages[stage](inputs)
            except RuntimeError:  # a run that fails midway leaves its shapes behind, and would spoil the next
                del self._stages[stage]
                raise

    def close(self) -> None:
        self._stages.clear()

    def _load(self, stage: Stage) -> Callable[[Arrays], Arrays]:
        manifest, names = self._bundle.manifest, self._target.stages[stage]
        compile_lanes = partial(_compile, self._core, self.threads)
        with _reporting(f"load the {stage}"):
            with self._bundle.loading(names) as files, _without_links(files) as path:
                model = self._core.read_model(path)
            if stage == "step":
                first, weights = manifest.buckets[0], sum(manifest.files[name].size for name in names)
                return Step(model, compile_lanes, weights, first.width * first.height // PATCH**2, self.threads)
            if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
            (request,) = compile_lanes(model)
        return lambda inputs: infer([(request, inputs)])[0]


def _compile(core: Any, threads: int, model: Any, lanes: int = 1) -> list[Any]:
    """One request for each lane. The lanes divide the cores between them."""
    # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    if threads < allowed_cores():  # pinned, all processes with such a limit would crowd on the first cores
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if lanes > 1:  # pinned, the lanes of two compiled steps could land on the same cores
        streams = min(lanes, threads)
        settings |= {"NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False, "SCHEDULING_CORE_TYPE": "PCORE_ONLY"}
    compiled = core.compile_model(model, "CPU", settings)
    return [compiled.create_infer_request() for _ in range(lanes)]


def _reporting(doing: str) -> AbstractContextManager[None]:
    return reporting("OpenVINO", doing, "Check the bundle with `tsubu-export verify`, or use the cpu back end")


@contextmanager
def _without_links(files: list[Path]) -> Iterator[Path]:
    """The first file, beside the others. OpenVINO refuses weights behind a link, which is how a hub cache has them."""
    if not any(file.is_symlink() for file in files):
        yield files[0]
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main, *_ = [shutil.copyfile(file, Path(folder, file.name)) for file in files]
        yield main


BACKEND = OpenVino
