"""Finds out what an earlier run of the same order has made, and what is missing."""

import itertools
import os
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tsubu_runtime.cli.jobs.order import Order, Picture
from tsubu_runtime.cli.jobs.record import Record
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request.jobs import shown

_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_REMEDY = "resume with what the run had, or leave out --resume and choose another folder with -o"


@dataclass
class Earlier:
    """The state of a folder. A new run's is empty."""

    digests: array = field(default_factory=lambda: array("q"))
    """Of each recorded picture's settings, by position. Any other has 0."""
    recorded: int = 0
    lost: dict[int, str] = field(default_factory=dict)
    """The files of recorded pictures that are gone or half written."""
    strays: set[str] = field(default_factory=set)
    """Files that the record doesn't know. After a power cut, the run's last pictures may be among them."""
    backends: set[str] = field(default_factory=set)

    @property
    def made(self) -> int:
        return self.recorded - len(self.lost)

    def knows(self, position: int) -> bool:
        return position < len(self.digests) and self.digests[position] != 0

    def has(self, picture: Picture) -> bool:
        return self.knows(picture.position) and picture.position not in self.lost


def resume(order: Order, total: int, destination: Destination, seed_is_drawn: bool) -> tuple[Order, Record, Earlier]:
    """Takes up the folder's latest run that fits. The order that it gives has that run's seed, if it was drawn."""
    refusals, paths = [], Record.find(destination)
    # An empty record, of a run that was killed as it loaded, would fit any command.
    for path in [path for path in paths if path.stat().st_size] or paths:
        record = Record(path, "r+b")
        try:
            return _take_up(order, total, destination, record, seed_is_drawn)
        except RequestError as refusal:
            record.close(keep_empty=True)
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    if not destination.file and any(destination.pictures()):
        raise RequestError(
            f"{destination.folder} has pictures but no record of a run; leave out --resume, or choose another -o"
        )
    return order, Record.create(destination, only=True), Earlier()


def is_half_written(path: Path) -> bool:
    """The start of a PNG, or zeros. Whatever else has the name is someone's work."""
    try:
        with path.open("rb", buffering=0) as stream:
            start = stream.read(len(_PNG_START))
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 4096))
            unfinished = _PNG_START.startswith(start.rstrip(b"\0")) and _PNG_END not in stream.read()
        return unfinished and _PNG_END not in path.read_bytes()  # an editor may have put its own data after the end
    except OSError:
        return False


def _take_up(
    order: Order, total: int, destination: Destination, record: Record, seed_is_drawn: bool
) -> tuple[Order, Record, Earlier]:
    keys = list(record.settings(order, next(order.pictures())))
    earlier, files, end = Earlier(), set(destination.pictures()), 0
    for line, end in record.read():  # noqa: B007
        position, name = line["index"], line["file"]
        if position >= total:
            raise RequestError(f"{record.path} is of a run with more than these {total} pictures; {_REMEDY}")
        if seed_is_drawn and line.get("run_seed") is not None:
            order, seed_is_drawn = order.with_seed(line["run_seed"]), False
        earlier.recorded += not earlier.knows(position)
        earlier.digests.extend(itertools.repeat(0, position + 1 - len(earlier.digests)))
        earlier.digests[position] = _digest(map(line.get, keys))
        earlier.backends.add(f"{line.get('backend')} {line.get('precision')}")
        if name not in files or is_half_written(destination.folder / name):
            earlier.lost[position] = name
        files.discard(name)
    earlier.strays = set(files)  # a set doesn't shrink
    for digest, picture in zip(earlier.digests, order.pictures(), strict=False):
        if digest and digest != _digest((settings := record.settings(order, picture)).values()):
            raise _other_settings(record, order, picture, settings)
    record.cut(end)
    record.draft.unlink(missing_ok=True)
    return order, record, earlier


def _digest(values: Iterable[Any]) -> int:
    return hash(tuple(repr(value) if isinstance(value, list | dict) else value for value in values)) or 1


def _other_settings(record: Record, order: Order, picture: Picture, now: Mapping[str, Any]) -> RequestError:
    *_, line = (line for line, _ in record.read() if line["index"] == picture.position)
    key = next(key for key in now if line.get(key) != now[key])
    before, after = ("none" if value is None else shown(value) for value in (line.get(key), now[key]))
    return RequestError(
        f"{order.place(picture.row)}{record.path.with_name(line['file'])} was made with other settings: "
        f"{key} {before}, not {after}; {_REMEDY}"
    )
