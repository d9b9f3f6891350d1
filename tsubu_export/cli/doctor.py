"""`tsubu-export doctor`."""

import typer

from tsubu_export.cli import shared
from tsubu_export.cli.diagnosis import diagnose
from tsubu_runtime.bundle.manifest import BACKENDS


def doctor(as_json: shared.Json = False) -> None:
    """Reports the GPU, its driver, the back ends and package clashes. Exits with 1 when something needs mending."""
    found = diagnose()
    if as_json:
        shared.print_json(found)
    else:
        typer.echo(found.system)
        if card := found.gpu:
            typer.echo(f"GPU: {card.name} ({card.arch}), with a driver for CUDA {card.cuda[0]}.{card.cuda[1]}")
        else:
            typer.echo(f"No GPU: {found.no_gpu}")
        rows = {name: ["no", reason] for name, reason in found.unavailable.items()}
        for name, support in found.backends.items():
            rows[name] = [", ".join(support.precisions), f"{support.library} on {support.device}"]
        shared.print_table(["back end", "runs", ""], [[name, *rows[name]] for name in BACKENDS])
        shared.print_table(["package", "version"], list(found.packages.items()))
        for problem in found.problems:
            typer.echo(f"Problem: {problem.cause}.\n  Remedy: {problem.remedy}.")
        if not found.problems:
            typer.echo("No problems found.")
    if found.problems:
        raise typer.Exit(1)
