"""What `tsubu-run` shows while it works: pictures done of the total, and the path of each."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tsubu_runtime.cli import console
from tsubu_runtime.process.interrupts import deferred_interrupt


class Report:
    """Its last line says how far the run got, however it ends."""

    def __init__(self, total: int, max_batch: int, steps: int, verbose: bool) -> None:
        self._total, self._max_batch, self._steps, self._verbose = total, max_batch, steps, verbose
        self._saved = self._steps_done = 0
        self._start = time.perf_counter()
        columns = TextColumn("{task.fields[pictures]}"), BarColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Progress(*columns, console=console.errors, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("starting", total=total, pictures=self._pictures())
        self._live = console.errors.is_interactive and not verbose

    def __enter__(self) -> Self:
        self._show_bar(True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._show_bar(False)
        seconds = time.perf_counter() - self._start
        if kind is None:
            console.errors.print(f"{self._total} picture{'s' * (self._total > 1)} in {seconds:.1f} s")
        elif kind is KeyboardInterrupt:
            raise console.Interrupted(f"{self._pictures()} saved in {seconds:.1f} s") from None
        elif self._saved:
            console.errors.print(f"{self._pictures()} saved in {seconds:.1f} s")

    def step(self) -> None:
        self._steps_done += 1
        if self._verbose:
            batches = -(-self._total // self._max_batch)
            console.errors.print(f"step {self._steps_done}/{batches * self._steps}")
        step = (self._steps_done - 1) % self._steps + 1
        batch = min(self._max_batch, self._total - self._saved)
        share = step / self._steps * 0.85  # decoding is the rest
        doing = f"step {step}/{self._steps}" if step < self._steps else "decoding"
        self._bar.update(self._task, completed=self._saved + batch * share, description=doing)
        self._show_bar(True)

    def timings(self, seconds: dict[str, float], evaluations: list[int]) -> None:
        if self._verbose:
            stages = ", ".join(f"{stage} {spent:.3f} s" for stage, spent in seconds.items())
            console.errors.print(f"{stages}; evaluations {', '.join(map(str, evaluations))}")

    def save(self, write: Callable[[], Path]) -> None:
        with deferred_interrupt():  # so that every file is counted
            path = write()
            self._saved += 1
        self._bar.update(self._task, completed=self._saved, pictures=self._pictures())
        self._show_bar(False)  # until the next step: the path may reach this terminal late, through a pipe
        typer.echo(path)

    def _pictures(self) -> str:
        return f"{self._saved} of {self._total} picture{'s' * (self._total > 1)}"

    def _show_bar(self, shown: bool) -> None:
        if self._live:
            (self._bar.start if shown else self._bar.stop)()
