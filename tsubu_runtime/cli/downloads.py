"""What the commands show while they fetch a bundle from the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from tsubu_runtime.bundle.hub import Advance
from tsubu_runtime.cli import console


def format_bytes(count: int) -> str:
    if count < 2**20:
        return f"{-(-count // 2**10)} KiB"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@contextmanager
def show_download(name: str, total: int) -> Iterator[Advance]:
    """A log gets the line, and a terminal a bar as well."""
    console.errors.print(f"fetching {format_bytes(total)} of {name}")
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    hidden = not console.errors.is_interactive
    with Progress(*columns, console=console.errors, transient=True, redirect_stdout=False, disable=hidden) as bar:
        yield partial(bar.advance, bar.add_task(name, total=total))
