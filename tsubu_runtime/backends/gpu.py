"""What `tensorrt` and `cuda` share: where tensors lie on the GPU, and the sampling loop as a replayed CUDA graph.

All stages and shapes take turns in one block of memory, which grows to the largest need so far. A call uploads all
of its inputs, so nothing in the block has to survive between calls, and a graph holds only addresses.
"""

import logging
import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tsubu_runtime.backends import Arrays, Backend
from tsubu_runtime.backends.device import Device, capability, on_gpu
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import Precision, Stage, Target
from tsubu_runtime.errors import BackendError
from tsubu_runtime.process.failures import reporting

CACHED_SHAPES = 16
AHEAD = 3
"""Evaluations queued past the one that progress waits for. They keep the GPU busy, and a cancel waits for them."""
_ALIGNMENT = 512
_FEEDBACK = {"state": "next_state", "previous": "velocity"}

logger = logging.getLogger("tsubu")
# Loading and closing wait for the whole GPU, which CUDA forbids while another pipeline records a graph.
_whole_gpu = threading.RLock()
Addresses = Mapping[str, int]


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Launch:
    """One stage at one shape."""

    outputs: dict[str, Tensor]
    scratch: int
    """Bytes of activations, which `enqueue` finds at the address named scratch."""
    enqueue: Callable[[Addresses], None]
    capturable: Callable[[], bool] = lambda: True


class Library(ABC):
    """A bundle's stages, loaded in an inference library."""

    @abstractmethod
    def prepare(self, stage: Stage, inputs: dict[str, Tensor]) -> Launch:
        """A step's call stays valid while it is held; another stage's only until the next."""

    def run_itself(self, stage: Stage, inputs: Arrays) -> Arrays | None:
        """The outputs, where the library moves this stage's data on its own."""
        return None

    @abstractmethod
    def close(self) -> None: ...


@dataclass
class _Step:
    call: Launch
    graph: Any = None
    tried: bool = False


class Runner:
    """Use it inside `on_gpu`."""

    def __init__(self, load: Callable[[int], Library]) -> None:
        self._device = Device()
        self._steps: OrderedDict[tuple[Any, ...], _Step] = OrderedDict()
        try:
            self._library = load(self._device.stream)
        except BaseException:
            self._device.close()
            raise

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        if stage == "step":  # through its graph, so that verification checks what sampling runs
            call, addresses, evaluate = self._start_step(inputs, {})
            evaluate()
        elif (outputs := self._library.run_itself(stage, inputs)) is not None:
            return outputs
        else:
            call = self._library.prepare(stage, _describe(inputs))
            addresses = self._place(call, inputs, {})
            call.enqueue(addresses)
        return {name: self._device.download(addresses[name], *tensor) for name, tensor in call.outputs.items()}

    def sample(self, inputs: Arrays, tables: Arrays, after: Callable[[int], None] | None) -> np.ndarray:
        """`tables` has one row for each evaluation, for some of the step's inputs."""
        device, count = self._device, len(tables["time"])
        first = {name: table[0] for name, table in tables.items()}
        call, addresses, evaluate = self._start_step(inputs | first, {f"all {n}": t for n, t in tables.items()})
        try:
            for index in range(count + AHEAD):
                if index < count:
                    for name, row in first.items():
                        device.copy(addresses[name], addresses[f"all {name}"] + index * row.nbytes, row.nbytes)
                    evaluate()
                    if after:
                        device.mark(index)
                if after and index >= AHEAD:
                    device.wait_for(index - AHEAD)
                    after(index - AHEAD)
        finally:
            device.wait()
        return device.download(addresses["state"], *call.outputs["next_state"])

    def close(self) -> None:
        with _whole_gpu, on_gpu():
            self._discard_graphs()
            self._steps.clear()
            self._library.close()
            self._device.close()

    def _start_step(self, inputs: Arrays, tables: Arrays) -> tuple[Launch, Addresses, Callable[[], None]]:
        device, tensors = self._device, _describe(inputs)
        step = self._cached_step(tensors)
        addresses = self._place(step.call, inputs, tables)

        def enqueue() -> None:
            step.call.enqueue(addresses)
            for name, output in _FEEDBACK.items():
                device.copy(addresses[name], addresses[output], tensors[name].nbytes)

        if not step.tried:
            step.call.enqueue(addresses)  # a library compiles and allocates on its first run of a shape
            device.wait()
            try:
                if not step.call.capturable():
                    raise BackendError("the library can't record this engine")
                with _whole_gpu:
                    step.graph = device.capture(enqueue)
            except BackendError as error:
                logger.warning("sampling without a CUDA graph, which gives the same picture more slowly: %s", error)
            step.tried = True
        return step.call, addresses, enqueue if step.graph is None else lambda: device.launch(step.graph)

    def _cached_step(self, tensors: dict[str, Tensor]) -> _Step:
        key = tuple(tensors.items())
        if key not in self._steps:
            if len(self._steps) >= CACHED_SHAPES:
                self._discard_graph(self._steps.popitem(last=False)[1])
            self._steps[key] = _Step(self._library.prepare("step", tensors))
        self._steps.move_to_end(key)
        return self._steps[key]

    def _place(self, call: Launch, inputs: Arrays, tables: Arrays) -> Addresses:
        """Uploads the inputs. The tables come last, so that their length moves nothing that a graph points to."""
        sizes = {name: tensor.nbytes for name, tensor in (_describe(inputs) | call.outputs).items()}
        sizes |= {"scratch": call.scratch} | {name: table.nbytes for name, table in tables.items()}
        offsets, end = {}, 0
        for name, size in sizes.items():
            offsets[name], end = end, end + -(-size // _ALIGNMENT) * _ALIGNMENT
        if end > self._device.size:
            self._discard_graphs()
            self._device.resize(end)
        addresses = {name: self._device.base + offset for name, offset in offsets.items()}
        for name, array in (inputs | tables).items():
            self._device.upload(addresses[name], array)
        return addresses

    def _discard_graphs(self) -> None:
        for step in self._steps.values():
            self._discard_graph(step)

    def _discard_graph(self, step: _Step) -> None:
        if step.graph is not None:
            self._device.discard(step.graph)
        step.graph, step.tried = None, False


def _describe(arrays: Arrays) -> dict[str, Tensor]:
    """In one order, whatever the caller's."""
    return {name: Tensor(arrays[name].shape, arrays[name].dtype) for name in sorted(arrays)}


class GpuBackend(Backend):
    def __init__(self, bundle: Bundle, target: Target, threads: int | None = None) -> None:
        super().__init__(bundle, target, threads)
        with _whole_gpu, on_gpu():
            self._runner = Runner(lambda stream: self.load(bundle, target, stream))
        self._close = weakref.finalize(self, self._runner.close)  # a pipeline that is dropped gives its memory back
        self._close.atexit = False

    @abstractmethod
    def load(self, bundle: Bundle, target: Target, stream: int) -> Library: ...

    @classmethod
    def precisions_on(cls, gpu_arch: str) -> tuple[Precision, ...]:
        # The models were trained in BF16, so nothing kept their activations inside FP16's range.
        return ("bf16", "fp16", "fp32") if capability(gpu_arch) >= 80 else ("fp16", "fp32")

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        with reporting(self.support.library, f"run the {stage}"), on_gpu():
            return self._runner.run(stage, inputs)

    def sample(
        self, inputs: Arrays, timeline: np.ndarray, coefficients: np.ndarray, after: Callable[[int], None] | None
    ) -> np.ndarray:
        with on_gpu():
            return self._runner.sample(inputs, {"time": timeline, "coefficients": coefficients}, after)

    def close(self) -> None:
        self._close()
