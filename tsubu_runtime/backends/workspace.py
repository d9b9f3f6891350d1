"""Where the loop's tensors lie while it runs."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from tsubu_runtime.bundle.contract import Stage

type Arrays = dict[str, np.ndarray]


class Workspace(Protocol):
    """Named tensors, and a queue of work on them."""

    depth: int
    """How many evaluations are worth having in the queue."""

    def run(self, stage: str) -> None:
        """Takes the stage's inputs by name, and leaves its outputs under theirs."""

    def copy(self, name: str, source: str) -> None: ...

    def copy_row(self, name: str, table: str, index: int) -> None: ...

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """The fastest way to queue again what `enqueue` does."""

    def watch(self, name: str | None) -> Callable[[], np.ndarray | None]:
        """Its result waits for the work that is queued now, and gives a small tensor as that work leaves it."""

    def read(self, name: str) -> np.ndarray: ...


class InMemory:
    """For a back end that takes arrays and works at once."""

    depth = 1

    def __init__(self, run: Callable[[str, Arrays], Arrays], stages: Mapping[str, Stage], tensors: Arrays) -> None:
        self._run, self._stages, self._tensors = run, stages, dict(tensors)

    def run(self, stage: str) -> None:
        self._tensors |= self._run(stage, {name: self._tensors[name] for name in self._stages[stage].inputs})

    def copy(self, name: str, source: str) -> None:
        self._tensors[name] = self._tensors[source]

    def copy_row(self, name: str, table: str, index: int) -> None:
        self._tensors[name] = self._tensors[table][index]

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def watch(self, name: str | None) -> Callable[[], np.ndarray | None]:
        tensor = self._tensors[name] if name else None
        return lambda: tensor

    def read(self, name: str) -> np.ndarray:
        return self._tensors[name]
