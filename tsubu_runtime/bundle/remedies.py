"""Remedies that several errors share."""

import errno
import shlex
from pathlib import Path

from tsubu_runtime.bundle.manifest import Manifest

FOR_ERRNO = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EMFILE: "raise the limit that `ulimit -n` shows",
    errno.EFBIG: "raise the limit that `ulimit -f` shows",
}
# A bare `tsubu-export build` would make Small, in engines/small.
MEND = "copy the bundle again, or repeat the `tsubu-export build` command that made it, with its folder as --out"


def build_here(folder: Path, manifest: Manifest, backend: str) -> str:
    """Into another folder, since the bundle's engines may serve other machines."""
    model = manifest.model
    words = ["--model", model.name]
    # The bundle doesn't know the builder's folders and files, so those are for the user to fill in.
    local = [place for place in ("source", "vae") if place in str(model.source.get("local"))]
    source = model.source | {place: f"{place.upper()}_FOLDER" for place in local}
    if isinstance(source.get("key_map"), dict):
        source["key_map"] = "KEY_MAP_FILE"
    for option in ("source", "revision", "snapshot", "vae", "vae_revision", "key_map"):
        if value := source.get(option):
            words += [f"--{option.replace('_', '-')}", str(value)]
    words += [f"--{flag.replace('_', '-')}" for flag in ("allow_missing_hashes", "allow_untrained") if source.get(flag)]
    if model.source.get("buckets"):
        words += ["--buckets", ",".join(f"{bucket.width}x{bucket.height}" for bucket in manifest.buckets)]
    words += ["--max-batch", str(manifest.limits.max_batch), "--backend", backend, "--out", f"{folder}-{backend}"]
    return f"Rebuild it on this machine with `tsubu-export build {shlex.join(words)}`"
