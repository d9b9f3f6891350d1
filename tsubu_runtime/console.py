"""What the commands share: messages on standard error, and failures as one line."""

import logging
import sys
from typing import Annotated

import typer
from rich.console import Console

from tsubu_runtime import __version__
from tsubu_runtime.errors import TsubuError
from tsubu_runtime.failures import reporting_memory

_INTERRUPTED = 130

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


def make_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def launch(app: typer.Typer) -> None:
    logging.getLogger("tsubu").addHandler(_Warnings(logging.WARNING))
    try:
        with reporting_memory():
            status = app(standalone_mode=False)
        if status == _INTERRUPTED:  # Typer has caught Ctrl-C
            raise Interrupted
    except Interrupted as interrupt:
        errors.print(f"interrupted: {interrupt}" if interrupt.args else "interrupted", style="yellow")
        status = _INTERRUPTED
    except (TsubuError, OSError) as error:
        errors.print(f"error: {' '.join(str(error).split())}", style="red")
        status = 1
    except typer.TyperException as error:
        errors.print(f"error: {error.format_message()} (--help lists the options)", style="red")
        status = 2
    sys.exit(status)
