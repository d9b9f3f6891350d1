"""`tsubu-export`, with a module for each of its commands."""

import os
from pathlib import Path

from tsubu_runtime.process.interrupts import exit_on_interrupt


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice on speed is about code that only checks ours
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # without them, PyTorch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or its VAE spends half its time in page faults
    with exit_on_interrupt():
        from tsubu_export.cli.app import app
        from tsubu_runtime.cli import console
    console.launch(app)
