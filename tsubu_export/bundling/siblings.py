"""Bundles in one parent folder share their equal files, as hard links.

Each has a name of its own for such a file, so deleting or rebuilding one leaves the others whole. No build writes into
a file that exists. If something else does, every bundle that has it fails its checksum.
"""

import contextlib
import os
import shutil
from pathlib import Path

from tsubu_export.bundling.receipts import RECEIPTS


def siblings(folder: Path) -> list[Path]:
    """The same owner's only: anyone can put a folder beside ours in a place like the temporary one."""
    folder, found = folder.resolve(), []
    with contextlib.suppress(OSError):
        owner = folder.stat().st_uid
        for other in sorted(folder.parent.iterdir()):
            with contextlib.suppress(OSError):
                if other != folder and (other / RECEIPTS).is_dir() and other.lstat().st_uid == owner:
                    found.append(other)
    return found


def share(source: Path, new: Path) -> None:
    """As a copy, where the file system has no hard links."""
    source = source.resolve(strict=True)
    try:
        os.link(source, new)
    except OSError:
        shutil.copyfile(source, new)
