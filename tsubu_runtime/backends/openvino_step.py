"""The step on OpenVINO: cut into pieces of fixed shape, which run two at a time on half of the cores each.

A fixed shape lets OpenVINO fuse the element-wise work, and cores that share no activations never wait for each
other's caches. Each is worth about a tenth of a step. A larger batch in one call gains nothing on a processor.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tsubu_runtime.backends import Arrays

_KEPT_BYTES = 2**29
"""Each compiled layout has its own copy of the weights. The most recent are kept, up to about this."""
_LAYOUTS_IN_A_BATCH = 4


class _Layout(NamedTuple):
    """Only the text's length is left to vary."""

    rows: int
    prompts: int
    patches: int
    lanes: int


class Step:
    def __init__(
        self, model: Any, compile_lanes: Callable[[Any, int], list[Any]], weights: int, patches: int, threads: int
    ) -> None:
        """`weights` is the model's size in bytes, and `patches` that of the bucket to be ready for."""
        self._model, self._compile, self._threads = model, compile_lanes, threads
        self._compiled: OrderedDict[_Layout, list[Any]] = OrderedDict()
        self._most = min(max(_KEPT_BYTES // weights, _LAYOUTS_IN_A_BATCH), 32)
        self._kept = 1  # so that this guess gives way when the first call wants another layout
        self._requests(_Layout(1, 1, patches, 2))

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = [np.flatnonzero(inputs["row_image"] == image) for image in range(len(inputs["state"]))]
        results = []
        for pair in zip(rows[::2], rows[1::2], strict=False):
            results += self._together([_piece(inputs, own) for own in pair])
        if len(rows) % 2:
            results.append(self._alone(inputs, len(rows) - 1))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _alone(self, inputs: Arrays, image: int) -> Arrays:
        """An image with no partner gives a lane to each of its rows. Both outputs are affine in the residual."""
        rows = dict.fromkeys([inputs["positive"][image], inputs["negative"][image]])
        results = self._together([_piece(inputs, np.array([row])) for row in rows])
        positive, negative, guidance = results[0], results[-1], inputs["guidance"][image]
        return {name: negative[name] + guidance * (positive[name] - negative[name]) for name in positive}

    def _together(self, pieces: list[Arrays]) -> list[Arrays]:
        layouts = [_Layout(len(p["context"]), len(p["keys"]), p["state"].shape[1], len(pieces)) for p in pieces]
        requests = [self._requests(layout)[lane] for lane, layout in enumerate(layouts)]
        self._kept = self._most
        calls = list(zip(requests, pieces, strict=True))
        try:
            if self._threads == 1:  # each layout has a thread of its own
                return [infer([call])[0] for call in calls]
            return infer(calls)
        except Exception:  # a run that fails midway leaves its shapes behind, and would spoil the next
            self._compiled.clear()
            raise

    def _requests(self, layout: _Layout) -> list[Any]:
        if layout not in self._compiled:
            if len(self._compiled) >= self._kept:
                self._compiled.popitem(last=False)
            model = self._model.clone()
            shapes = {port.any_name: port.get_partial_shape() for port in model.inputs}
            leading = dict.fromkeys(("state", "previous", "positive", "negative", "guidance"), 1)
            leading |= dict.fromkeys(("row_image", "context", "row_text", "has_text"), layout.rows)
            leading |= dict.fromkeys(("keys", "values", "text_bias", "text_rows"), layout.prompts)
            for name, size in leading.items():
                shapes[name][0] = size
            for name in ("state", "previous", "cos", "sin"):
                shapes[name][len(shapes[name]) - 2] = layout.patches
            model.reshape(shapes)
            self._compiled[layout] = self._compile(model, layout.lanes)
        self._compiled.move_to_end(layout)
        return self._compiled[layout]


def _piece(inputs: Arrays, rows: np.ndarray) -> Arrays:
    """The step's inputs, cut down to one or both rows of one image. A lone row stands on both sides of the guidance."""
    image, numbers = inputs["row_image"][rows[:1]], np.arange(len(rows), dtype=np.int32)
    prompts = max(1, int(inputs["has_text"][rows].sum()))
    texts = inputs["row_text"][rows[:prompts]]
    return {
        **inputs,
        **{name: inputs[name][image] for name in ("state", "previous", "guidance")},
        **{name: inputs[name][rows] for name in ("context", "has_text")},
        **{name: inputs[name][texts] for name in ("keys", "values", "text_bias")},
        **{name: numbers[[np.argmax(rows == inputs[name][image])]] for name in ("positive", "negative")},
        "row_image": np.zeros_like(numbers),
        "text_rows": numbers[:prompts],
        "row_text": np.minimum(numbers, prompts - 1),
    }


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
