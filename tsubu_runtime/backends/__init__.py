"""A back end loads a bundle's four stages and runs them. Each is imported only when it is asked for."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import BackendName, Precision, Stage, Target
from tsubu_runtime.process import forks
from tsubu_runtime.process.cores import usable_cores

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Support:
    """What a back end finds on this machine."""

    library: str  # name and version
    device: str
    precisions: tuple[Precision, ...]  # best first
    gpu_arch: str | None = None

    def fingerprint(self, precision: Precision) -> str:
        """All that could make the same files give other results."""
        return f"{self.library}, {precision}, {self.device}"


class Backend(ABC):
    """Used by one thread at a time, though not always the same one."""

    name: ClassVar[BackendName]

    def __init__(self, bundle: Bundle, target: Target, threads: int | None = None) -> None:
        """Subclasses load the stages, and raise `BackendError` when they can't."""
        self.support = self.detect()
        self.device = self.support.device
        self.precision = target.precision
        cores = usable_cores()
        self.threads = min(threads or cores, cores)
        """The most that may work at once."""
        forks.never_free_in_a_child(self)

    @classmethod
    @abstractmethod
    def detect(cls) -> Support:
        """Raises `BackendError`, with the remedy, when the back end can't run here."""

    @classmethod
    def precisions_on(cls, gpu_arch: str) -> tuple[Precision, ...]:
        """What a GPU back end offers on a card that may be elsewhere, best first."""
        return ()

    @property
    def fingerprint(self) -> str:
        return self.support.fingerprint(self.precision)

    @abstractmethod
    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        """Inputs are C-contiguous and may be read-only. The results belong to the caller."""

    def sample(
        self, inputs: Arrays, timeline: np.ndarray, coefficients: np.ndarray, after: Callable[[int], None] | None
    ) -> np.ndarray:
        """Runs the step once for each row of `timeline` and `coefficients`, and gives the final state.

        `inputs` holds the step's other inputs. `after` gets the index of each finished evaluation, and may raise.
        """
        for index, (time, row) in enumerate(zip(timeline, coefficients, strict=True)):
            outputs = self.run("step", inputs | {"time": time, "coefficients": row})
            inputs = inputs | {"state": outputs["next_state"], "previous": outputs["velocity"]}
            if after:
                after(index)
        return inputs["state"]

    @abstractmethod
    def close(self) -> None: ...


def backend_class(name: BackendName) -> type[Backend]:
    return importlib.import_module(f"{__name__}.{name}").BACKEND
