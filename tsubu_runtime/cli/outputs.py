"""Saves pictures without ever replacing a file."""

import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tsubu_runtime.bundle.remedies import FOR_ERRNO
from tsubu_runtime.errors import RequestError
from tsubu_runtime.process.paths import expand_home
from tsubu_runtime.request.jobs import Job


def file_stem(job: Job) -> str:
    """ASCII, which every file system and terminal encoding can hold."""
    words = "-".join(re.findall("[a-z0-9]+", job.prompt.text.lower()))[:48].strip("-") or "picture"
    return f"{words}-{job.seed}"


class Destination:
    def __init__(self, target: str) -> None:
        """`target` is a .png file or a folder. It is tried now, so that no picture is made only to be lost."""
        path = expand_home(target)
        is_folder = os.path.isdir(path) or target.endswith(("/", os.sep))  # noqa: PTH112 (never raises)
        if not is_folder and path.suffix.lower() in (
            ".jpg",
            ".jpeg",
            ".webp",
            ".gif",
            ".bmp",
            ".tif",
            ".tiff",
            ".avif",
        ):
            raise RequestError(f"tsubu writes PNG, not {path.suffix}; name a .png file or a folder")
        self._file = path if path.suffix.lower() == ".png" and not is_folder else None
        self._folder = path.parent if self._file else path
        self._numbers = itertools.count(2)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # A name a little longer than ours, which has room for a number.
            tempfile.NamedTemporaryFile(dir=self._folder, prefix=f".{path.name if self._file else ''}").close()
        except OSError as error:
            raise _unwritable(path, error) from error

    def save(self, stem: str, data: bytes) -> Path:
        """`stem` names the file when the target is a folder. A name that is taken gets a number."""
        for path in self._names(stem):
            try:
                _create(path, data)
            except FileExistsError:
                continue
            except OSError as error:
                raise _unwritable(path, error) from error
            break
        return path

    def _names(self, stem: str) -> Iterator[Path]:
        first = self._file or self._folder / f"{stem}.png"
        yield first
        for number in self._numbers if self._file else itertools.count(2):
            yield first.with_stem(f"{first.stem}-{number}")


def _create(path: Path, data: bytes) -> None:
    stream = path.open("xb")  # if this fails, whatever has that name is not ours to remove
    try:
        with stream:
            stream.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _unwritable(path: Path, error: OSError) -> RequestError:
    remedy = FOR_ERRNO.get(error.errno or 0, "choose another place with -o")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy += ", or use -o"
    return RequestError(f"can't write to {path}: {error.strerror}; {remedy}")
