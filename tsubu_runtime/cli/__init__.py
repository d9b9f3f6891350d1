"""`tsubu-run`, and the console that all three commands share."""

from tsubu_runtime.process.interrupts import exit_on_interrupt


def main() -> None:
    with exit_on_interrupt():
        from tsubu_runtime.cli import console, run
    console.launch(run.app)
