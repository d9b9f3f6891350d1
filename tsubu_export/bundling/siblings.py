"""Bundles of different weights in one parent folder share their equal files, as hard links.

Each has a name of its own for such a file, so deleting or rebuilding one leaves the others whole. No build writes into
a file that exists. If something else does, every bundle that has it fails its checksum.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tsubu_export.bundling.receipts import RECEIPTS
from tsubu_runtime.bundle.manifest import Manifest, Target
from tsubu_runtime.bundle.manifest_file import read_manifest
from tsubu_runtime.errors import BundleError


def siblings(folder: Path, dit_digest: str) -> list[Path]:
    """Published bundles with another DiT. Whoever builds the same one twice wants an independent result.

    Only the same owner's count: anyone can put a folder beside ours in a place like the temporary one.
    """
    folder, found = folder.resolve(), []
    with contextlib.suppress(OSError):
        owner = folder.stat().st_uid
        for other in sorted(folder.parent.iterdir()):
            with contextlib.suppress(OSError, BundleError):
                is_ours = other != folder and (other / RECEIPTS).is_dir() and other.lstat().st_uid == owner
                if is_ours and read_manifest(other).model.digests.get("dit") != dit_digest:
                    found.append(other)
    return found


def stages_verified_by(folders: Iterable[Path], manifest: Manifest, target: Target, fingerprint: str) -> set[str]:
    """Those whose very files have passed the very same probes in a sibling's build, in this setting."""

    def check(manifest: Manifest, target: Target, stage: str) -> object:
        """Files are named after their contents."""
        probes = [probe for probe in manifest.probes_for(target) if probe.stage == stage]
        return manifest.built_by, manifest.stages.get(stage), target.stages.get(stage), probes

    found: set[str] = set()
    for folder in folders:
        with contextlib.suppress(BundleError):
            other = read_manifest(folder)
            for its in (each for each in other.targets if fingerprint in each.verified_on):
                found |= {name for name in target.stages if check(other, its, name) == check(manifest, target, name)}
    return found


def share(source: Path, new: Path) -> None:
    """As a copy, where the file system has no hard links."""
    source = source.resolve(strict=True)
    try:
        os.link(source, new)
    except OSError:
        shutil.copyfile(source, new)
