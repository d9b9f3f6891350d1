"""Remedies that several errors share."""

import errno
import os
import shlex
from pathlib import Path

from tsubu_runtime.bundle.hub import in_hub_cache
from tsubu_runtime.bundle.manifest import FORMAT, Manifest
from tsubu_runtime.version import __version__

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
    out = Path("engines", folder.parent.parent.name.rpartition("--")[2]) if in_hub_cache(folder) else folder
    return f"Rebuild it on this machine with `{_command(manifest, backend, f'{out}-{backend}')}`"


def add_here(folder: Path, manifest: Manifest, backend: str) -> str:
    """For a target that takes no other's place. It goes into the bundle itself where a build would keep all of that."""
    same_tsubu = (manifest.format, manifest.built_by, manifest.skipped) == (FORMAT, __version__, ())
    if not same_tsubu or in_hub_cache(folder) or not os.access(folder, os.W_OK):
        return build_here(folder, manifest, backend)
    return f"Add this machine's to the bundle with `{_command(manifest, backend, str(folder))}`"


def _command(manifest: Manifest, backend: str, out: str) -> str:
    model = manifest.model
    family = str(model.source.get("model", model.name))
    words = ["--model", family, *(["--name", model.name] if model.name != family else [])]
    # The bundle doesn't know the builder's folders and files, so those are for the user to fill in.
    local = [place for place in ("source", "vae") if place in str(model.source.get("local"))]
    source = model.source | {place: f"{place.upper()}_FOLDER" for place in local}
    if isinstance(source.get("key_map"), dict):
        source["key_map"] = "KEY_MAP_FILE"
    for option in ("source", "revision", "snapshot", "vae", "vae_revision", "key_map", "weights", "trained_on"):
        if value := source.get(option):
            words += [f"--{option.replace('_', '-')}", str(value)]
    if isinstance(loras := source.get("loras"), list):
        words += [word for lora in loras for word in ("--lora", str(lora))]
    flags = ("allow_missing_hashes", "allow_untrained", "allow_unproven")
    words += [f"--{flag.replace('_', '-')}" for flag in flags if source.get(flag)]
    if model.source.get("buckets"):
        words += ["--buckets", ",".join(f"{bucket.width}x{bucket.height}" for bucket in manifest.buckets)]
    words += ["--max-batch", str(manifest.limits.max_batch), "--backend", backend, "--out", out]
    return f"tsubu-export build {shlex.join(words)}"
