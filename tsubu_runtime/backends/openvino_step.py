"""The step on OpenVINO: cut into pieces of fixed shape, which run two at a time on half of the cores each.

A fixed shape lets OpenVINO fuse the element-wise work, and cores that share no activations never wait for each
other's caches. Each is worth about a tenth of a step.
"""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tsubu_runtime.backends import Arrays
from tsubu_runtime.backends.openvino_compiler import Compiled, Compiler
from tsubu_runtime.bundle.contract import Stage

_FIXED_AXES = ("images", "rows", "prompts", "patches")
"""Only the text's length is left to vary."""
_LANES = 2
_KEPT_BYTES = 2**29
"""Each compiled layout takes about twice the weights' size. The latest two are kept, and more up to this."""


class _Layout(NamedTuple):
    sizes: tuple[int, ...]  # of the fixed axes
    lanes: int


class Step:
    def __init__(self, model: Any, stage: Stage, compiler: Compiler, weights: int, patches: int) -> None:
        """`weights` is the model's size in bytes, and `patches` that of the bucket to be ready for."""
        self._model, self._stage, self._compiler = model, stage, compiler
        self._compiled: OrderedDict[_Layout, Compiled] = OrderedDict()
        self._most = min(max(_KEPT_BYTES // (2 * weights), 2), 32)
        self._kept = 1  # so that this guess gives way when the first call wants another layout
        self._expected = (1, 1, 1, patches)
        self._requests(_Layout(self._expected, _LANES))

    def __call__(self, inputs: Arrays) -> Arrays:
        pieces = _pieces(self._stage, inputs)
        sizes = self._stage.sizes({name: array.shape for name, array in pieces[0].items()})
        requests = self._requests(_Layout(tuple(sizes.get(axis, 1) for axis in _FIXED_AXES), min(len(pieces), _LANES)))
        self._kept, at_once, results = self._most, min(len(requests), self._compiler.threads), []
        try:
            for first in range(0, len(pieces), at_once):
                results += infer(list(zip(requests, pieces[first : first + at_once], strict=False)))
        except Exception:  # a run that fails midway leaves its shapes behind, and would spoil the next
            self._compiled.clear()
            raise
        return _joined(self._stage, inputs, results)

    def _requests(self, layout: _Layout) -> list[Any]:
        if layout not in self._compiled:
            if len(self._compiled) >= self._kept:
                self._compiled.popitem(last=False)
            self._compiled[layout] = self._compiler.recall(layout.lanes, layout.sizes) or self._compile(layout)
        self._compiled.move_to_end(layout)
        return self._compiled[layout].requests

    def _compile(self, layout: _Layout) -> Compiled:
        fixed: dict[Any, int] = dict(zip(_FIXED_AXES, layout.sizes, strict=True))
        model = self._model.clone()
        shapes = {port.any_name: port.get_partial_shape() for port in model.inputs}
        for name, port in self._stage.inputs.items():
            for position, axis in enumerate(port.axes):
                if axis in fixed:
                    shapes[name][position] = fixed[axis]
        model.reshape(shapes)
        # The first-load check runs a lone row in every bucket, and would fill the cache with those.
        keep = layout.lanes > 1 or layout.sizes == self._expected
        return self._compiler.compile(model, layout.lanes, layout.sizes, keep)


def _pieces(stage: Stage, inputs: Arrays) -> list[Arrays]:
    """The inputs for each item of the split axis, with the one item of each other axis that it points to."""
    if stage.split is None:
        return [inputs]
    ports, pieces = stage.inputs, []
    pointers = {
        port.indexes: inputs[name] for name, port in ports.items() if port.axes == (stage.split,) and port.indexes
    }
    for item in range(stage.sizes({name: array.shape for name, array in inputs.items()})[stage.split]):
        picks: dict[Any, int] = {axis: values[item] for axis, values in pointers.items()} | {stage.split: item}
        cut = {name: inputs[name][picks[port.axes[0]]][None] for name, port in ports.items() if port.axes[0] in picks}
        pieces.append(inputs | cut | {name: np.zeros(1, np.int32) for name, port in ports.items() if port.indexes})
    return pieces


def _joined(stage: Stage, inputs: Arrays, results: list[Arrays]) -> Arrays:
    outputs = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    if stage.blend is None:
        return outputs
    start, end, weight = (inputs[name] for name in stage.blend)
    return {name: x[start] + weight[:, None, None] * (x[end] - x[start]) for name, x in outputs.items()}


def infer(calls: list[tuple[Any, Arrays]]) -> list[Arrays]:
    """Runs requests side by side, on OpenVINO's threads. On the caller's it leaves state that hangs a forked child."""
    try:
        for request, inputs in calls:
            request.start_async(inputs, share_inputs=False)
    finally:
        with ExitStack() as waits:  # for each, even when another has failed
            for request, _ in calls:
                waits.callback(request.wait)
    return [_named(request.results) for request, _ in calls]


def _named(outputs: Any) -> Arrays:
    """An output also inherits the names of nodes fused into it, which start with their operator's capital."""
    return {name: array for port, array in outputs.items() for name in port.names if name.islower()}
