"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from tsubu_runtime.backends import Arrays, Backend, Support, libraries
from tsubu_runtime.backends.openvino_links import read_model
from tsubu_runtime.backends.openvino_step import Step, infer
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import PATCH, Target
from tsubu_runtime.process import forks
from tsubu_runtime.process.cores import allowed_cores
from tsubu_runtime.process.failures import reporting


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
        self._core = libraries.openvino().Core()
        self._core.set_property({"ENABLE_MMAP": False})  # the process dies when someone overwrites a mapped file
        # It then reads each weight through a new 8 MiB buffer. glibc reuses such blocks only after it has freed a
        # larger one (see M_MMAP_THRESHOLD in mallopt(3)), which spares Small over a million page faults.
        np.empty(2**24, np.uint8)
        self._stages: dict[str, Callable[[Arrays], Arrays]] = {}
        with _reporting("load"), ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(self._load, bundle.manifest.needed_stages))

    def _run(self, stage: str, inputs: Arrays) -> Arrays:
        with _reporting(f"run the {stage}"):
            return self._stages[stage](inputs)

    def close(self) -> None:
        self._stages.clear()

    def _load(self, stage: str) -> None:
        self._stages[stage] = self._compiled(stage)

    def _compiled(self, stage: str) -> Callable[[Arrays], Arrays]:
        manifest, names = self.bundle.manifest, self.target.stages[stage].files
        # The loop's other stages are too short to share out, and their idle threads would spin beside the step's.
        threads = 1 if stage != "step" and stage in manifest.loop.body else self.threads
        compile_lanes = partial(_compile, self._core, threads)
        with _reporting(f"load the {stage}"):
            with self.bundle.loading(names) as files:
                model = read_model(self._core, files)
            if stage == "step":
                first, weights = manifest.buckets[0], sum(manifest.files[name].size for name in names)
                patches = first.width * first.height // PATCH**2
                return Step(model, manifest.stages[stage], compile_lanes, weights, patches, threads)
            if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
            (request,) = compile_lanes(model)
        return _Whole(request, partial(_import, self._core, threads))


class _Whole:
    """A stage that is compiled once, for every shape.

    A run that fails midway leaves its shapes in the compiled graph. Later runs then fail, give wrong values or corrupt
    the heap, also on a new request and after `release_memory`. Only a new graph is sound.
    """

    def __init__(self, request: Any, import_graph: Callable[[np.ndarray], Any]) -> None:
        self._request, self._import, self._spoilt = request, import_graph, False
        self._exported: np.ndarray | None = None

    def __call__(self, inputs: Arrays) -> Arrays:
        if self._spoilt:
            self._renew()
        try:
            return infer([(self._request, inputs)])[0]
        except Exception:
            self._spoilt = True
            raise

    def _renew(self) -> None:
        """From memory, since the bundle may be gone by now. If it fails, the weights are there for the next try."""
        if self._exported is None:  # an imported graph can't be exported again, so this is kept
            compiled = self._request.get_compiled_model()
            compiled.release_memory()
            exported = np.frombuffer(compiled.export_model().getbuffer(), np.uint8)
            self._request, self._exported = self._import(exported), exported
        else:
            self._request = None
            self._request = self._import(self._exported)
        self._spoilt = False


def _compile(core: Any, threads: int, model: Any, lanes: int = 1) -> list[Any]:
    """One request for each lane. The lanes divide the cores between them."""
    compiled = core.compile_model(model, "CPU", _settings(threads, lanes))
    return [compiled.create_infer_request() for _ in range(lanes)]


def _import(core: Any, threads: int, exported: np.ndarray) -> Any:
    """A request on a new graph. Its weights are those in `exported`, not a copy."""
    tensor = libraries.openvino().Tensor(exported, shared_memory=True)
    return core.import_model(tensor, "CPU", _settings(threads, 1)).create_infer_request()


def _settings(threads: int, lanes: int) -> dict[str, Any]:
    # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    if threads < allowed_cores():  # pinned, all processes with such a limit would crowd on the first cores
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if lanes > 1:  # pinned, the lanes of two compiled steps could land on the same cores
        streams = min(lanes, threads)
        settings |= {"NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False, "SCHEDULING_CORE_TYPE": "PCORE_ONLY"}
    return settings


def _reporting(doing: str) -> AbstractContextManager[None]:
    return reporting("OpenVINO", doing, "Check the bundle with `tsubu-export verify`, or use the cpu back end")


BACKEND = OpenVino
