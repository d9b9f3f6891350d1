"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tsubu_runtime import libraries
from tsubu_runtime.backends import Arrays, Backend, Support
from tsubu_runtime.backends.openvino_step import Step, named
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import BackendError
from tsubu_runtime.manifest import PATCH, STAGES, Stage, Target


class OpenVino(Backend):
    name = "openvino"

    @classmethod
    def detect(cls) -> Support:
        openvino = libraries.openvino()
        core = openvino.Core()
        native = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        device = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        return Support(
            f"OpenVINO {openvino.__version__.split('-')[0]}", device, ("bf16", "fp32") if native else ("fp32",)
        )

    def __init__(self, bundle: Bundle, target: Target) -> None:
        super().__init__(bundle, target)
        core = libraries.openvino().Core()

        def load(stage: Stage) -> Callable[[Arrays], Arrays]:
            with _without_links([bundle.file(name) for name in target.stages[stage]]) as path, _loading(stage):
                model = core.read_model(path)
            if stage == "step":
                first = bundle.manifest.buckets[0]
                weights = sum(bundle.manifest.files[name].size for name in target.stages[stage])
                return Step(model, partial(_compile, core, stage), weights, first.width * first.height // PATCH**2)
            if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
            (request,) = _compile(core, stage, model)
            return lambda inputs: named(request.infer(inputs, share_inputs=False))

        with ThreadPoolExecutor() as pool:
            self._stages = dict(zip(STAGES, pool.map(load, STAGES), strict=True))

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        return self._stages[stage](inputs)

    def close(self) -> None:
        self._stages.clear()


def _compile(core: Any, stage: Stage, model: Any, lanes: int = 1) -> list[Any]:
    """One request for each lane. The lanes divide the cores between them."""
    # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    if lanes > 1:  # pinned, the lanes of two compiled steps could land on the same cores
        settings |= {"NUM_STREAMS": lanes, "ENABLE_CPU_PINNING": False, "SCHEDULING_CORE_TYPE": "PCORE_ONLY"}
    with _loading(stage):
        compiled = core.compile_model(model, "CPU", settings)
    return [compiled.create_infer_request() for _ in range(lanes)]


@contextmanager
def _loading(stage: Stage) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(f"OpenVINO can't load the {stage}: {error}. Upgrade it, or use the cpu back end") from error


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
