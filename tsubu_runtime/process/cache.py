"""Results of slow work, kept in the user's cache folder for later processes. Any of it may be deleted at any time."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
import xxhash

MAX_BYTES = 4 * 2**30
"""Past this, the entries that were used longest ago go. Small needs 0.7 GiB, and 0.13 more for each further size."""
LEAST_BYTES = 2**24
"""Work on a smaller file is as quickly done again."""
_SUM_BYTES = 16


def fetch(key: object) -> tuple[memoryview, mmap.mmap] | None:
    """What was stored under an equal key, and its mapping; None if it is absent or damaged.

    An entry is only ever replaced or deleted, never written in place, so unlike a bundle's file it is safe to map.
    """
    path = _path(key)
    try:
        with path.open("rb") as stream:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # ValueError: it is empty
        return None
    content = memoryview(mapping)[:-_SUM_BYTES]
    if _sum(key, content) != mapping[-_SUM_BYTES:]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content, mapping


def store(key: object, make: Callable[[], bytes | memoryview]) -> None:
    """With no writable cache `make` is not called. Then, or with no room, the next process does the work again."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as stream:
                content = make()
                stream.writelines([content, _sum(key, content)])
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim(path.parent)


def forget(key: object) -> None:
    with contextlib.suppress(OSError):
        _path(key).unlink()


def _path(key: object) -> Path:
    return platformdirs.user_cache_path("tsubu") / "loading" / xxhash.xxh3_128_hexdigest(repr(key).encode())


def _sum(key: object, content: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(repr(key).encode())
    checksum.update(content)
    return checksum.digest()


def _trim(folder: Path) -> None:
    room = MAX_BYTES
    for status, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda pair: -pair[0].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
