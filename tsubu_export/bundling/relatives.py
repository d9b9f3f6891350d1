"""Spares other weights of one model most of the search for their default tolerance, the longest phase of a build."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tsubu_export.release import Release
from tsubu_export.verify.tolerance import TOLERANCES
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.bundle.manifest_file import read_manifest
from tsubu_runtime.errors import BundleError


def tolerance_of_relatives(folders: Iterable[Path], release: Release, size: Size) -> float | None:
    """The largest among the bundles there that have the same model, text encoder and default size."""
    found = []
    for folder in folders:
        with contextlib.suppress(BundleError):
            manifest = read_manifest(folder)
            model, first = manifest.model, manifest.buckets[0]
            kin = model.source.get("model"), model.digests.get("encoder"), (first.width, first.height)
            if kin == (release.options.model, release.digests["encoder"], size) and manifest.tolerance in TOLERANCES:
                found.append(manifest.tolerance)
    return max(found, default=None)
