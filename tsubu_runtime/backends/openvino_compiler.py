"""Compiles OpenVINO's graphs, and keeps the large ones for later processes."""

import contextlib
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.openvino_lanes import Lane
from tsubu_runtime.process import cache
from tsubu_runtime.process.cores import allowed_cores

_ISA_LIMITS = ("OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


@dataclass(frozen=True)
class Compiled:
    lanes: list[Lane]
    """They divide the cores between them."""
    exported: np.ndarray | None = None
    """What it was imported from. Its weights are those in here, not a copy."""
    mapping: mmap.mmap | None = None

    def release_pages(self) -> None:
        """OpenVINO works on repacked weights, so the mapped ones need not stay in memory once it has made those."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Compiler:
    core: Any
    threads: int
    identity: tuple[str, ...] | None
    """The checksums of a stage's files, or None for one that compiles too quickly to be worth keeping."""

    def recall(self, lanes: int = 1, shape: object = None) -> Compiled | None:
        if self.identity is None or (found := cache.fetch(self._key(lanes, shape))) is None:
            return None
        content, mapping = found
        try:
            compiled = self.from_exported(np.frombuffer(content, np.uint8), lanes, mapping)
        except RuntimeError:  # compiling says what is wrong, if anything but this entry is
            return None
        compiled.release_pages()
        return compiled

    def compile(self, model: Any, lanes: int = 1, shape: object = None, keep: bool = True) -> Compiled:
        """`shape` stands for how the model was reshaped."""
        compiled = self.core.compile_model(model, "CPU", self._settings(lanes))
        if self.identity is not None and keep:
            with contextlib.suppress(MemoryError, RuntimeError):  # it needs room for one more copy of the weights
                cache.store(self._key(lanes, shape), lambda: compiled.export_model().getbuffer())
            if stored := self.recall(lanes, shape):  # unlike the fresh one, it holds no second copy of its weights
                return stored
        return Compiled([Lane(compiled) for _ in range(lanes)])

    def from_exported(self, exported: np.ndarray, lanes: int = 1, mapping: mmap.mmap | None = None) -> Compiled:
        tensor = libraries.openvino().Tensor(exported, shared_memory=True)
        compiled = self.core.import_model(tensor, "CPU", self._settings(lanes))
        return Compiled([Lane(compiled) for _ in range(lanes)], exported, mapping)

    def _key(self, lanes: int, shape: object) -> object:
        """All that a compiled graph depends on. Machines may share a home folder, and their processors a name."""
        processor = [self.core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        instructions = np.show_config("dicts").get("SIMD Extensions"), [*map(os.environ.get, _ISA_LIMITS)]
        library = libraries.openvino().__version__
        return library, processor, instructions, self.identity, shape, self.threads, self._settings(lanes)

    def _settings(self, lanes: int) -> dict[str, Any]:
        # The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
        settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # and round the inputs of weights stored in INT8
        if self.threads < allowed_cores():  # pinned, all processes with such a limit would crowd on the first cores
            settings |= {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        if lanes > 1:  # pinned, the lanes of two compiled steps could land on the same cores
            streams = min(lanes, self.threads)
            settings |= {"NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False, "SCHEDULING_CORE_TYPE": "PCORE_ONLY"}
        return settings
