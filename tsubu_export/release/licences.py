"""Finds the terms that come with a release's weights, so that a bundle can pass them on."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tsubu_export.release.files import reading

_CARD = "README.md"
_LICENCE = re.compile(r"(\w+[-_])?(licen[cs]es?|notices?|copying)([-_.][\w.-]+)?", re.IGNORECASE | re.ASCII)
_CODE = (".py", ".sh", ".bin", ".pt", ".safetensors")


def candidates(files: Iterable[str], folder: str = ".") -> list[str]:
    """Of a repository's files, the licences in that folder; failing those, its model card."""
    inside = [path for path in map(PurePosixPath, sorted(files)) if path.parent == PurePosixPath(folder)]
    found = [path for path in inside if _LICENCE.fullmatch(path.name) and path.suffix not in _CODE]
    return list(map(str, found or [path for path in inside if path.name == _CARD]))


def find_licences(release: Path, encoder: Path, vae: Path) -> dict[str, Path]:
    """By the names that a bundle gives them, such as `vae-LICENSE.txt`."""
    of_vae = _in_folder(vae)
    if not of_vae and vae.name == "vae" and (vae.parent / "model_index.json").is_file():  # a Diffusers pipeline's
        of_vae = _in_folder(vae.parent)
    found = {"release": _in_folder(release), "encoder": _in_folder(encoder), "vae": of_vae}
    return {f"{owner}-{path.name}": path for owner, paths in found.items() for path in paths}


def _in_folder(folder: Path) -> list[Path]:
    paths = [folder / name for name in candidates(path.name for path in folder.iterdir() if path.is_file())]
    return [path for path in paths if path.name != _CARD or _states_a_licence(path)]


def _states_a_licence(card: Path) -> bool:
    """On the hub, a line of the card's front matter is often all that there is."""
    with reading(card, "is damaged"):
        front = re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.DOTALL)
    return bool(front and re.search(r"^license:", front[1], re.MULTILINE))
