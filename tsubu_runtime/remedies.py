"""Remedies that several errors share."""

import shlex
from pathlib import Path

from tsubu_runtime.manifest import Manifest

MORE_MEMORY = "free some, raise this process's limit, or make fewer pictures at once"
# A bare `tsubu-export build` would make Small, in engines/small.
MEND = "copy the bundle again, or repeat the `tsubu-export build` command that made it, with its folder as --out"


def build_here(folder: Path, manifest: Manifest, backend: str) -> str:
    """Into another folder, since the bundle's engines may serve other machines."""
    model = manifest.model
    words = ["--model", model.name]
    for option in ("source", "revision", "snapshot", "vae", "vae_revision", "key_map"):
        if value := model.source.get(option):
            words += [f"--{option.replace('_', '-')}", str(value)]
    if model.source.get("allow_missing_hashes"):
        words.append("--allow-missing-hashes")
    if model.source.get("buckets"):
        words += ["--buckets", ",".join(f"{bucket.width}x{bucket.height}" for bucket in manifest.buckets)]
    words += ["--max-batch", str(manifest.limits.max_batch), "--backend", backend, "--out", f"{folder}-{backend}"]
    return f"Rebuild it on this machine with `tsubu-export build {shlex.join(words)}`"
