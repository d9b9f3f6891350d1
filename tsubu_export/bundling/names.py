"""A bundle's files are named after their contents, so equal ones are stored once and none is ever rewritten."""

import re
from pathlib import Path

from tsubu_runtime.bundle.folder import describe_file

FILES = "files"
"""One folder for all of them: ONNX readers look for a graph's weights only beside it."""

_DIGITS = 16
_BUILT = re.compile(rf"{FILES}/[0-9a-f]{{{_DIGITS}}}-[^/]+|parts/[\w-]+-[0-9a-f]{{16}}/[^/]+")


def stored_name(path: Path) -> str:
    """What the manifest calls that file."""
    return f"{FILES}/{describe_file(path).xxh3[:_DIGITS]}-{path.name}"


def is_built(name: str) -> bool:
    """Whether a build would give a file that name. Format 1 kept its files under `parts`."""
    return bool(_BUILT.fullmatch(name))
