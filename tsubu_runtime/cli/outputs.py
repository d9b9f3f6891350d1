"""Saves pictures without ever replacing a file."""

import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        self.file = path if path.suffix.lower() == ".png" and not is_folder else None
        self.folder = path.parent if self.file else path
        self._numbers: dict[str, Iterator[int]] = {}
        with explaining_failure(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            # A name a little longer than ours, which has room for a number.
            tempfile.NamedTemporaryFile(dir=self.folder, prefix=f".{path.name if self.file else ''}").close()

    def save(self, stem: str, data: bytes) -> Path:
        """`stem` names the file when the target is a folder. A name that is taken gets a number."""
        for path in self.names(stem):
            with explaining_failure(path), suppress(FileExistsError):
                create(path, data)
                break
        return path

    def names(self, stem: str) -> Iterator[Path]:
        """Those to try, without end. A number is offered once, so many pictures of one stem take linear time."""
        first = self.file or self.folder / f"{stem}.png"
        yield first
        for number in self._numbers.setdefault(first.name, itertools.count(2)):
            yield first.with_stem(f"{first.stem}-{number}")

    def pictures(self) -> Iterator[str]:
        """The names of the PNG files in the folder."""
        with os.scandir(self.folder) as entries:
            yield from (entry.name for entry in entries if entry.name.lower().endswith(".png"))


def create(path: Path, data: bytes) -> None:
    stream = path.open("xb")  # if this fails, whatever has that name is not ours to remove
    try:
        with stream:
            stream.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = FOR_ERRNO.get(error.errno or 0, "choose another place with -o")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy += ", or use -o"
        raise RequestError(f"can't write to {path}: {error.strerror}; {remedy}") from error
