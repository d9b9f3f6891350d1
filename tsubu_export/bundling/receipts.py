"""What builds have written into a folder. Only files that a receipt lists are ever deleted."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from tsubu_export.bundling.names import FILES, is_built
from tsubu_runtime.bundle.manifest import BundlePath, File, Record

RECEIPTS = ".tsubu-receipts"


class Part(Record):
    """Files that are made together. A receipt holds one."""

    kind: Literal["tsubu-part"]
    files: dict[BundlePath, File]
    content: Any
    """What its writer wants the manifest to say."""


def read_receipt(path: Path) -> Part | None:
    try:
        return Part.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def receipts(folder: Path) -> Iterator[tuple[Path, Part]]:
    """Format 1 had each beside its files."""
    for path in [*folder.glob(f"{RECEIPTS}/*.json"), *folder.glob("parts/*/part.json")]:
        if not path.parent.is_symlink() and (part := read_receipt(path)):
            yield path, part


def delete_unused(folder: Path, used: Collection[str]) -> None:
    """A receipt outlives its files, so what can't be deleted now goes another time."""
    for receipt, part in list(receipts(folder)):
        if unused := [name for name in part.files if name not in used]:
            paths = [folder / name for name in unused if is_built(name)]
            with contextlib.suppress(OSError):  # in use on Windows
                for path in paths:
                    if not path.parent.is_symlink():  # other bundles may share that folder
                        path.unlink(missing_ok=True)
                if len(unused) == len(part.files):
                    receipt.unlink()
            for parent in {path.parent for path in paths} - {folder / FILES}:
                _remove_if_empty(parent, parent.parent)


def _remove_if_empty(*folders: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
