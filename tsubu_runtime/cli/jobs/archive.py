"""Saves a run's pictures so that, whenever it is killed, its record has every one of them."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from tsubu_runtime.cli.jobs.order import Order, Picture
from tsubu_runtime.cli.jobs.record import Record
from tsubu_runtime.cli.jobs.resume import Earlier, is_half_written
from tsubu_runtime.cli.outputs import Destination, create, explaining_failure

logger = logging.getLogger("tsubu")


class Archive:
    """A picture's line is written first, and then its file appears whole. A line with no file is simply redone."""

    def __init__(
        self, order: Order, destination: Destination, record: Record, earlier: Earlier, backend: Mapping[str, str]
    ) -> None:
        self._order, self._destination, self._record, self._backend = order, destination, record, backend
        self._lost, self._reserved, self._strays = earlier.lost, set(earlier.lost.values()), earlier.strays

    def save(self, picture: Picture, stem: str, data: bytes) -> Path:
        if name := self._lost.get(picture.position):
            with explaining_failure(path := self._destination.folder / name):
                self._restore(path, data)
            return path
        for path in self._destination.names(stem):
            with explaining_failure(path), contextlib.suppress(FileExistsError), self._record.undone_on_failure():
                if self._is_own_stray(path, data):
                    self._record.add(self._order, picture, path.name, self._backend)
                    self._restore(path, data)
                    break
                if path.name not in self._reserved and not os.path.lexists(path):
                    self._record.add(self._order, picture, path.name, self._backend)
                    self._publish(path, data)
                    break
        if picture.name and path.stem != picture.name:
            logger.warning("%s%s.png is taken, so it is %s", self._order.place(picture.row), picture.name, path.name)
        return path

    def _is_own_stray(self, path: Path, data: bytes) -> bool:
        if path.name not in self._strays:
            return False
        self._strays.remove(path.name)
        return path.is_file() and (is_half_written(path) or path.read_bytes() == data)

    def _restore(self, path: Path, data: bytes) -> None:
        if is_half_written(path):
            path.unlink()
        with contextlib.suppress(FileExistsError):
            self._publish(path, data)

    def _publish(self, path: Path, data: bytes) -> None:
        draft = self._record.draft
        draft.unlink(missing_ok=True)
        create(draft, data)
        try:
            path.hardlink_to(draft)  # unlike a rename, it never replaces a file
        except OSError:  # FAT and mounted object stores have no links. A name that is taken fails here again
            create(path, data)
        finally:
            draft.unlink()
