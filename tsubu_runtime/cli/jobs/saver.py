"""Compresses and writes pictures on a thread of its own, while the engine draws the next."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tsubu_runtime.process.interrupts import deferred_interrupt


class Saver:
    """Pictures are saved in the order given, and all that were drawn are saved, after Ctrl-C too."""

    def __init__(self, backlog: int, saved: Callable[[Path], None]) -> None:
        """The engine waits once it is `backlog` pictures ahead. `saved` is called on the caller's thread."""
        self._backlog, self._saved = backlog, saved
        self._thread = ThreadPoolExecutor(1, "tsubu-save")
        self._pending: deque[Future[Path]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with deferred_interrupt():
            self._thread.shutdown()
        self.collect()

    def add(self, save: Callable[[], Path]) -> None:
        if len(self._pending) >= self._backlog:
            self._pending[0].exception()  # waits
            self.collect()
        with deferred_interrupt():  # so that every file is counted
            self._pending.append(self._thread.submit(save))

    def collect(self) -> None:
        """Reports what has been saved by now, and raises the first failure."""
        failure = None
        while self._pending and self._pending[0].done():
            if error := self._pending[0].exception():
                failure = failure or error
                self._pending.popleft()
            else:
                self._saved(self._pending.popleft().result())
        if failure:
            raise failure
