"""What `tsubu-run` shows while it works: pictures done of the total, and the path of each."""

import time
from pathlib import Path
from typing import Self

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tsubu_runtime.cli import console


class Report:
    """Its last line says how far the run got, however it ends."""

    def __init__(self, total: int, verbose: bool, resumable: bool) -> None:
        self._total, self._verbose = total, verbose
        self._hint = "; --resume makes the rest" if resumable else ""
        self._saved = self._drawn = self._batch = self._step = self._steps = 0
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
            raise console.Interrupted(f"{self._pictures()} saved in {seconds:.1f} s{self._hint}") from None
        elif self._saved:
            console.errors.print(f"{self._pictures()} saved in {seconds:.1f} s")

    def start_batch(self, pictures: int, steps: int) -> None:
        self._drawn += self._batch
        self._batch, self._step, self._steps = pictures, 0, steps

    def step(self) -> None:
        self._step += 1
        doing = f"step {self._step}/{self._steps}"
        if self._verbose:
            console.errors.print(doing)
        if self._live:
            share = self._step / self._steps * 0.85  # decoding is the rest
            doing = doing if self._step < self._steps else "decoding"
            self._bar.update(
                self._task, completed=self._drawn + self._batch * share, description=doing, pictures=self._pictures()
            )
            self._show_bar(True)

    def timings(self, seconds: dict[str, float], evaluations: list[int]) -> None:
        if self._verbose:
            stages = ", ".join(f"{stage} {spent:.3f} s" for stage, spent in seconds.items())
            console.errors.print(f"{stages}; evaluations {', '.join(map(str, evaluations))}")

    def saved(self, path: Path) -> None:
        self._saved += 1
        self._show_bar(False)  # until the next step: the path may reach this terminal late, through a pipe
        typer.echo(path)

    def _pictures(self) -> str:
        return f"{self._saved} of {self._total} picture{'s' * (self._total > 1)}"

    def _show_bar(self, shown: bool) -> None:
        if self._live:
            (self._bar.start if shown else self._bar.stop)()
