"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tsubu_runtime import libraries
from tsubu_runtime.backends import Arrays, Backend, Support
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import BackendError
from tsubu_runtime.manifest import STAGES, Stage, Target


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

        def load(stage: Stage) -> Any:
            # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
            settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
            path = bundle.stage(target, stage)
            try:
                with _without_links([bundle.file(name) for name in target.stages[stage]]) as readable:
                    model = core.read_model(readable)
                if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                    model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
                return core.compile_model(model, "CPU", settings).create_infer_request()
            except RuntimeError as error:
                raise BackendError(
                    f"OpenVINO can't load {path}: {error}. Upgrade it, or use the cpu back end"
                ) from error

        with ThreadPoolExecutor() as pool:
            self._requests = dict(zip(STAGES, pool.map(load, STAGES), strict=True))

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        outputs = self._requests[stage].infer(inputs, share_inputs=False)
        # An output also inherits the names of nodes fused into it, which start with their operator's capital.
        return {name: array for port, array in outputs.items() for name in port.names if name.islower()}

    def close(self) -> None:
        self._requests.clear()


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
