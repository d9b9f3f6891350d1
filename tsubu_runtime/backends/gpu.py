"""What `tensorrt` and `cuda` share: where tensors lie on the GPU, and the loop's body as a replayed CUDA graph.

All stages and shapes take turns in one block of memory, which grows to the largest need so far. A call uploads all
of its inputs, so nothing in the block has to survive between calls, and a graph holds only addresses.
"""

import logging
import math
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tsubu_runtime.backends import Arrays, Backend
from tsubu_runtime.backends.device import Device, capability, on_gpu, whole_gpu
from tsubu_runtime.backends.workspace import Workspace
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import Manifest, Precision, Target
from tsubu_runtime.errors import BackendError
from tsubu_runtime.process.failures import reporting

CACHED_SHAPES = 16
DEPTH = 4
"""Evaluations in the queue. Those past the one that progress waits for keep the GPU busy; a cancel waits for them."""
_ALIGNMENT = 512

logger = logging.getLogger("tsubu")
type Addresses = Mapping[str, int]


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
    """A bundle's stages, in an inference library."""

    @abstractmethod
    def load(self, stage: str) -> None: ...

    @abstractmethod
    def prepare(self, stage: str, inputs: dict[str, Tensor]) -> Launch:
        """For a stage of the loop's body, it stays valid while it is held; for another, only until the next."""

    def run_itself(self, stage: str, inputs: Arrays) -> Arrays | None:
        """The outputs, where the library moves this stage's data on its own."""
        return None

    @abstractmethod
    def close(self) -> None: ...


@dataclass
class _Body:
    """The loop's body at one shape."""

    launches: dict[str, Launch]
    graph: Any = None
    tried: bool = False


@dataclass
class _OnGpu:
    """A `Workspace`."""

    device: Device
    body: _Body
    tensors: dict[str, Tensor]
    addresses: Addresses
    depth: int = DEPTH

    def run(self, stage: str) -> None:
        self.body.launches[stage].enqueue(self.addresses)

    def copy(self, name: str, source: str) -> None:
        self.device.copy(self.addresses[name], self.addresses[source], self.tensors[name].nbytes)

    def copy_row(self, name: str, table: str, index: int) -> None:
        size = self.tensors[name].nbytes
        self.device.copy(self.addresses[name], self.addresses[table] + index * size, size)

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        body, device = self.body, self.device
        if not body.tried:
            for stage in body.launches:  # a library compiles and allocates on its first run of a shape
                self.run(stage)
            device.wait()
            try:
                if not all(launch.capturable() for launch in body.launches.values()):
                    raise BackendError("the library can't record this engine")
                with whole_gpu:
                    body.graph = device.capture(enqueue)
            except BackendError as error:
                logger.warning("sampling without a CUDA graph, which gives the same picture more slowly: %s", error)
            body.tried = True
        return enqueue if body.graph is None else lambda: device.launch(body.graph)

    def watch(self, name: str | None) -> Callable[[], np.ndarray | None]:
        return self.device.watch(self.addresses[name], *self.tensors[name]) if name else self.device.mark()

    def read(self, name: str) -> np.ndarray:
        return self.device.download(self.addresses[name], *self.tensors[name])


class Runner:
    """Use it inside `on_gpu`."""

    def __init__(self, manifest: Manifest, open_library: Callable[[int], Library]) -> None:
        self._stages, self._loop = manifest.stages, manifest.loop
        self._device = Device()
        self._bodies: OrderedDict[tuple[Any, ...], _Body] = OrderedDict()
        try:
            self.library = open_library(self._device.stream)
        except BaseException:
            self._device.close()
            raise

    def run(self, stage: str, inputs: Arrays) -> Arrays:
        if (outputs := self.library.run_itself(stage, inputs)) is not None:
            return outputs
        launch = self.library.prepare(stage, _describe(inputs))
        addresses = self._place([launch], inputs, {})
        launch.enqueue(addresses)
        return {name: self._device.download(addresses[name], *tensor) for name, tensor in launch.outputs.items()}

    @contextmanager
    def workspace(self, tensors: Arrays) -> Iterator[Workspace]:
        stages = [self._stages[stage] for stage in self._loop.body]
        made = {name for stage in stages for name in stage.outputs}
        inputs = {name: tensors[name] for stage in stages for name in stage.inputs if name not in made}
        body = self._body(_describe(inputs))
        addresses = self._place(body.launches.values(), inputs, {n: tensors[n] for n in self._loop.scanned.values()})
        outputs = {name: tensor for launch in body.launches.values() for name, tensor in launch.outputs.items()}
        try:
            yield _OnGpu(self._device, body, _describe(inputs) | outputs, addresses)
        finally:
            self._device.wait()

    def close(self) -> None:
        with whole_gpu, on_gpu():
            self._discard_graphs()
            self._bodies.clear()
            self.library.close()
            self._device.close()

    def _body(self, inputs: dict[str, Tensor]) -> _Body:
        key = tuple(inputs.items())
        if key not in self._bodies:
            with whole_gpu:
                if len(self._bodies) >= CACHED_SHAPES:
                    self._discard_graph(self._bodies.popitem(last=False)[1])
                self._bodies[key] = self._prepare_body(inputs)
        self._bodies.move_to_end(key)
        return self._bodies[key]

    def _prepare_body(self, inputs: dict[str, Tensor]) -> _Body:
        known, launches = dict(inputs), {}
        for stage in self._loop.body:
            launches[stage] = self.library.prepare(stage, {name: known[name] for name in self._stages[stage].inputs})
            known |= launches[stage].outputs
        return _Body(launches)

    def _place(self, launches: Collection[Launch], inputs: Arrays, tables: Arrays) -> Addresses:
        """Uploads the inputs. The tables come last, so that their length moves nothing that a graph points to."""
        sizes = {name: tensor.nbytes for name, tensor in _describe(inputs).items()}
        sizes |= {name: tensor.nbytes for launch in launches for name, tensor in launch.outputs.items()}
        sizes |= {"scratch": max(launch.scratch for launch in launches)}
        sizes |= {name: table.nbytes for name, table in tables.items()}
        offsets, end = {}, 0
        for name, size in sizes.items():
            offsets[name], end = end, end + -(-size // _ALIGNMENT) * _ALIGNMENT
        if end > self._device.size:
            with whole_gpu:
                self._discard_graphs()
                self._device.resize(end)
        addresses = {name: self._device.base + offset for name, offset in offsets.items()}
        for name, array in (inputs | tables).items():
            self._device.upload(addresses[name], array)
        return addresses

    def _discard_graphs(self) -> None:
        for body in self._bodies.values():
            self._discard_graph(body)

    def _discard_graph(self, body: _Body) -> None:
        if body.graph is not None:
            self._device.discard(body.graph)
        body.graph, body.tried = None, False


def _describe(arrays: Arrays) -> dict[str, Tensor]:
    """In one order, whatever the caller's."""
    return {name: Tensor(arrays[name].shape, arrays[name].dtype) for name in sorted(arrays)}


class GpuBackend(Backend):
    batches = True

    def __init__(self, bundle: Bundle, target: Target, threads: int | None = None) -> None:
        super().__init__(bundle, target, threads)
        with whole_gpu, on_gpu():
            self._runner = Runner(bundle.manifest, self.open_library)
        self._close = weakref.finalize(self, self._runner.close)  # a pipeline that is dropped gives its memory back
        self._close.atexit = False
        try:
            for stage in bundle.manifest.needed_stages:
                self._load(stage)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def open_library(self, stream: int) -> Library:
        """It must not refer to this back end, which could then never be dropped."""

    @classmethod
    def precisions_on(cls, gpu_arch: str) -> tuple[Precision, ...]:
        # The models were trained in BF16, so nothing kept their activations inside FP16's range.
        return ("bf16", "fp16", "fp32") if capability(gpu_arch) >= 80 else ("fp16", "fp32")

    @contextmanager
    def workspace(self, tensors: Arrays) -> Iterator[Workspace]:
        with on_gpu(), self._runner.workspace(tensors) as workspace:
            yield workspace

    def _load(self, stage: str) -> None:
        with whole_gpu, on_gpu():
            self._runner.library.load(stage)

    def _run(self, stage: str, inputs: Arrays) -> Arrays:
        with reporting(self.support.library, f"run the {stage}"), on_gpu():
            return self._runner.run(stage, inputs)

    def close(self) -> None:
        self._close()
