"""What the commands share: messages on standard error, and failures as one line."""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tsubu_runtime import __version__
from tsubu_runtime.bundle.remedies import FOR_ERRNO
from tsubu_runtime.errors import TsubuError
from tsubu_runtime.process.failures import lacks_memory, too_little_memory
from tsubu_runtime.process.interrupts import INTERRUPTED

_NO_WORKING_FOLDER = "the working folder has been deleted; `cd` to one that exists"

errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Interrupted(Exception):
    """Ctrl-C, with what was done by then."""


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(f"warning: {record.getMessage()}", style="yellow")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tsubu {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]
"""A command takes it as `version: console.Version = False`."""
Engines = Annotated[
    str | None, typer.Option(help="The bundle: a folder or hf://OWNER/NAME[@REVISION]. Default: the best in ./engines.")
]


def make_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def launch(app: typer.Typer) -> None:
    logging.getLogger("tsubu").addHandler(_Warnings(logging.WARNING))
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # tsubu's own limit is lower, and says so
    try:
        if _working_folder_is_gone():  # PyTorch's libraries would end the process
            raise TsubuError(_NO_WORKING_FOLDER)
        status = app(standalone_mode=False)
        if status == INTERRUPTED:  # Typer has caught Ctrl-C
            raise Interrupted
        if sys.stdout:  # `>&-` leaves none
            sys.stdout.flush()
    except (Interrupted, KeyboardInterrupt) as interrupt:
        errors.print(f"interrupted: {interrupt}" if interrupt.args else "interrupted", style="yellow")
        status = INTERRUPTED
    except typer.TyperException as error:
        errors.print(f"error: {error.format_message()} (--help lists the options)", style="red")
        status = 2
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        errors.print(f"error: {' '.join(message.split())}", style="red")
        status = 1
    sys.exit(status)


def _explain(error: Exception) -> str | None:
    """The cause and the remedy. A defect has none, and keeps its traceback."""
    if isinstance(error, TsubuError):
        return str(error)
    if lacks_memory(error):
        return str(too_little_memory())
    return _explain_system(error) if isinstance(error, OSError) else None


def _explain_system(error: OSError) -> str:
    if refusal := _output_refusal():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        return f"can't write to standard output: {refusal.strerror}; redirect it to another place"
    if isinstance(error, FileNotFoundError) and _working_folder_is_gone():
        return _NO_WORKING_FOLDER
    if error.errno is None:  # a library's own words
        return str(error)
    remedy = FOR_ERRNO.get(error.errno, "check that the command's files and folders exist and may be used")
    paths = " or ".join(str(path) for path in (error.filename, error.filename2) if path is not None)
    return f"can't use {paths}: {error.strerror}; {remedy}" if paths else f"{error.strerror}; {remedy}"


def _output_refusal() -> OSError | None:
    try:
        if sys.stdout:
            sys.stdout.flush()
            os.write(sys.stdout.fileno(), b"")  # with no buffer to flush, a full device still refuses this
    except OSError as error:
        return error if error.errno else None  # a stream in memory has no descriptor
    return None


def _working_folder_is_gone() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False
