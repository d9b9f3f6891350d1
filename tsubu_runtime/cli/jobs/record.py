"""A run's record: one line of JSON for each picture, beside the pictures."""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json, to_json

from tsubu_runtime.cli.jobs.order import Order, Picture
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request.jobs import format_sizes

_START = b'{"index":'


class Record:
    """Each run has its own, and holds a lock on it that ends with the process, however that ends."""

    def __init__(self, path: Path, mode: str) -> None:
        self.path, self._stream = path, path.open(mode, buffering=0)
        self._folder = path.parent.resolve()
        self.draft = path.with_name(f".{path.name}.part")
        """Where the run writes a picture before it gives it its name."""
        try:
            fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._stream.close()
            raise _in_use(path) from None
        except OSError:
            pass  # some network file systems have no locks

    @classmethod
    def create(cls, destination: Destination, only: bool = False) -> Self:
        """`only` is for a run that found no record, so that one which appears meanwhile is its twin's."""
        for number in itertools.count(1):
            path = destination.folder / f"{_stem(destination)}{f'-{number}' * (number > 1)}.jsonl"
            with contextlib.suppress(FileExistsError):
                return cls(path, "xb")
            if only:
                break
        raise _in_use(path)

    @staticmethod
    def find(destination: Destination) -> list[Path]:
        """The latest first."""
        pattern = re.compile(rf"{re.escape(_stem(destination))}(?:-(\d+))?\.jsonl")
        found = filter(None, (pattern.fullmatch(path.name) for path in destination.folder.iterdir()))
        return [destination.folder / name[0] for name in sorted(found, key=lambda name: -int(name[1] or 1))]

    def settings(self, order: Order, picture: Picture) -> dict[str, Any]:
        """Those that a resumed run must share. Its paths start at the record, so the record is a job file itself."""
        settings = {"name": picture.name, **picture.settings._asdict(), "model_hash": order.manifest.model.hash}
        for key in ("size", "original_size"):
            settings[key] = settings[key] and format_sizes([settings[key]])
        for key in ("image", "mask"):
            settings[key] = settings[key] and _text(os.path.relpath(settings[key].resolve(), self._folder))
        return settings

    def add(self, order: Order, picture: Picture, file: str, backend: Mapping[str, str]) -> None:
        model = order.manifest.model
        line = {"index": picture.position, "file": _text(file), **self.settings(order, picture)}
        line |= {"model": model.name, "snapshot": model.snapshot, **backend}
        line["run_seed"] = order.command.seed if picture.row.seed is None else None
        for key, value in picture.row.others.items():
            while key in line:
                key = f"input_{key}"
            line[key] = value
        data = to_json(line, inf_nan_mode="null") + b"\n"
        while data:
            data = data[self._stream.write(data) :]

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        end = self._stream.tell()
        try:
            yield
        except BaseException:
            self.cut(end)
            raise

    def cut(self, end: int) -> None:
        self._stream.truncate(end)
        self._stream.seek(end)

    def read(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Its lines, and where each ends. A last one that a kill or a power cut left unfinished is passed over."""
        end = 0
        with self.path.open("rb") as stream:
            for number, text in enumerate(stream, 1):
                if not text.endswith(b"\n") and _START.startswith(text[: len(_START)].rstrip(b"\0")):
                    return
                try:
                    line = from_json(text)
                except ValueError:
                    line = None
                if not (text.endswith(b"\n") and _is_line(line)):
                    raise RequestError(
                        f"{self.path}, line {number}, is not as tsubu-run writes it; delete it, or use another -o"
                    )
                end += len(text)
                yield line, end

    def close(self, keep_empty: bool = False) -> None:
        with self._stream:
            if not keep_empty and not os.fstat(self._stream.fileno()).st_size:
                self.path.unlink(missing_ok=True)


def _stem(destination: Destination) -> str:
    return f"{destination.file.stem}.record" if destination.file else "record"


def _text(path: str) -> str:
    """JSON can't hold a path's bytes that aren't UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def _is_line(line: Any) -> bool:
    return (
        isinstance(line, dict)
        and isinstance(line.get("index"), int)
        and line["index"] >= 0
        and isinstance(line.get("run_seed"), int | None)
        and isinstance(line.get("file"), str)
        and re.fullmatch(r"[^/\0]+\.png", line["file"], re.IGNORECASE) is not None
    )


def _in_use(path: Path) -> RequestError:
    return RequestError(f"another tsubu-run is writing {path}; wait for it to end, or choose another folder with -o")
