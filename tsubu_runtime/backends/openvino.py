"""OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it."""

import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tsubu_runtime import libraries
from tsubu_runtime.backends import Arrays, Backend, Support
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import BackendError
from tsubu_runtime.manifest import PATCH, STAGES, Stage, Target
from tsubu_runtime.rows import one_image

_Layout = tuple[int, int, int]
"""The rows, rows with text and patches of one image. Only the text's length is left to vary."""
_STEP_BYTES = 2**29
"""Each compiled step has its own copy of the weights. The most recent are kept, up to about this."""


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
        self._core = libraries.openvino().Core()
        self._requests: dict[Stage, Any] = {}
        self._steps: OrderedDict[_Layout, Any] = OrderedDict()
        weights = sum(bundle.manifest.files[name].size for name in target.stages["step"])
        self._kept_steps = min(max(_STEP_BYTES // weights, 3), 32)  # one batch can have three layouts
        first = bundle.manifest.buckets[0]

        def load(stage: Stage) -> None:
            with _without_links([bundle.file(name) for name in target.stages[stage]]) as path, _loading(stage):
                model = self._core.read_model(path)
            if stage == "step":
                self._step_model = model
                self._step((2, 1, first.width * first.height // PATCH**2))
                return
            if stage == "decoder":  # it gets one image at a time, and needs half the memory when it knows that
                model.reshape([1, -1, -1, model.input().partial_shape[3].get_length()])
            self._requests[stage] = self._compile(stage, model)

        with ThreadPoolExecutor() as pool:
            list(pool.map(load, STAGES))

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        if stage != "step":
            return _infer(self._requests[stage], inputs)
        # One image already saturates a processor, and a step compiled for its exact shape is a tenth faster.
        results = []
        for image in range(len(inputs["state"])):
            own = one_image(inputs, image)
            results.append(_infer(self._step((len(own["context"]), len(own["keys"]), own["state"].shape[1])), own))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def close(self) -> None:
        self._requests.clear()
        self._steps.clear()
        self._step_model = None

    def _step(self, layout: _Layout) -> Any:
        if layout not in self._steps:
            if len(self._steps) >= self._kept_steps:
                self._steps.popitem(last=False)
            rows, prompts, patches = layout
            model = self._step_model.clone()
            leading = dict.fromkeys(("state", "previous", "positive", "negative", "guidance"), 1)
            leading |= dict.fromkeys(("row_image", "context", "row_text", "has_text"), rows)
            leading |= dict.fromkeys(("keys", "values", "text_bias", "text_rows"), prompts)
            shapes = {port.any_name: port.get_partial_shape() for port in model.inputs}
            for name, size in leading.items():
                shapes[name][0] = size
            for name in ("state", "previous", "cos", "sin"):
                shapes[name][len(shapes[name]) - 2] = patches
            model.reshape(shapes)
            self._steps[layout] = self._compile("step", model)
        self._steps.move_to_end(layout)
        return self._steps[layout]

    def _compile(self, stage: Stage, model: Any) -> Any:
        # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        with _loading(stage):
            return self._core.compile_model(model, "CPU", settings).create_infer_request()


def _infer(request: Any, inputs: Arrays) -> Arrays:
    outputs = request.infer(inputs, share_inputs=False)
    # An output also inherits the names of nodes fused into it, which start with their operator's capital.
    return {name: array for port, array in outputs.items() for name in port.names if name.islower()}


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
