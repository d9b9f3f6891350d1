"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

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
        core = libraries.openvino().Core()
        core.set_property({"ENABLE_MMAP": False})  # the process dies when someone overwrites a mapped file

        def load(stage: Stage) -> Step | _Whole:
            compile_lanes = partial(_compile, core, self.threads)
            with _reporting(f"load the {stage}"):
                with bundle.loading(target.stages[stage]) as files, _without_links(files) as path:
                    model = core.read_model(path)
                if stage == "step":
                    first = bundle.manifest.buckets[0]
                    weights = sum(bundle.manifest.files[name].size for name in target.stages[stage])
                    return Step(model, compile_lanes, weights, first.width * first.height // PATCH**2, self.threads)
                if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                    model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
                return _Whole(model, compile_lanes)

        with _reporting("load"), ThreadPoolExecutor(self.threads) as pool:
            self._stages = dict(zip(STAGES, pool.map(load, STAGES), strict=True))

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        with _reporting(f"run the {stage}"):
            try:
                return self._stages[stage](inputs)
            except RuntimeError:  # a run that fails midway leaves its shapes behind, and spoils the next
                self._stages[stage].discard_compiled()
                raise

    def close(self) -> None:
        self._stages.clear()


class _Whole:
    """A stage that runs in one piece, at any shape."""

    def __init__(self, model: Any, compile_lanes: Callable[[Any], list[Any]]) -> None:
        self._compile = partial(compile_lanes, model)
        self._requests = self._compile()

    def __call__(self, inputs: Arrays) -> Arrays:
        self._requests = self._requests or self._compile()
        return infer([(self._requests[0], inputs)])[0]

    def discard_compiled(self) -> None:
        self._requests = []


def _compile(core: Any, threads: int, model: Any, lanes: int = 1) -> list[Any]:
    """One request for each lane. The lanes divide the cores between them."""
    settings: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",  # the graphs carry their casts; it would narrow sines and norms as well
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # pinned, two compiled steps or two processes could land on the same cores
    }
    if threads < allowed_cores():  # otherwise it knows best which sockets and kinds of core to use
        settings["INFERENCE_NUM_THREADS"] = threads
    if lanes > 1:
        settings |= {"NUM_STREAMS": min(lanes, threads), "SCHEDULING_CORE_TYPE": "PCORE_ONLY"}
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
