"""What a bundle calls its model in PNGs and on a server, and the folder that it gets by default."""

import os
import re
from pathlib import Path

from tsubu_export.errors import BuildError
from tsubu_export.release.adapters import split_scale
from tsubu_export.release.options import MODELS, ReleaseOptions

LONGEST = 100
_USUAL_FILES = ("adapter_model", "pytorch_lora_weights", "model", "ema")


def title(options: ReleaseOptions, given: str | None) -> str:
    """Tuned weights never take a plain model's, so they can't pass for it or take its folder."""
    plain = "+".join([options.model, *map(_short, filter(None, [options.weights, *options.loras]))])
    if given is None:
        return "".join(filter(str.isprintable, plain))[:LONGEST]
    name = given.strip()
    if not name or len(name) > LONGEST or not name.isprintable() or "/" in name:  # it ends a server's URL
        raise BuildError(f"--name takes 1 to {LONGEST} printable characters on one line, and no slash")
    if _folder_name(name).lower() in MODELS and name != plain:
        raise BuildError(f"--name {name} is kept for the release's own weights of that model; choose another")
    return name


def default_folder(name: str) -> Path:
    return Path("engines", _folder_name(name))


def _folder_name(name: str) -> str:
    """One component, which any file system can hold and no shell needs quoted."""
    return re.sub(r"[^\w.+@-]+", "-", name).strip(".-").encode()[:200].decode(errors="ignore") or "model"


def _short(option: str) -> str:
    place, scale = split_scale(option)
    place = Path(os.path.normpath(place.absolute()))
    stem = place.name.removesuffix(".safetensors")
    by_folder = stem in _USUAL_FILES and place.parent != Path.home()  # whose name is the user's
    return (place.parent.name if by_folder else stem) + ("" if scale in (None, 1) else f"@{scale:g}")
