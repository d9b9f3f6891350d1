"""All the pictures that one command asks for, and the batches that they are drawn in."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tsubu_runtime.bundle.manifest import Manifest, Size
from tsubu_runtime.cli.jobs.job_file import JobFile
from tsubu_runtime.cli.jobs.rows import COLUMNS, Row
from tsubu_runtime.cli.jobs.settings import Settings, size_of_picture
from tsubu_runtime.errors import RequestError
from tsubu_runtime.process.paths import expand_home
from tsubu_runtime.request.edits import default_strength, nearest_bucket

_SETTINGS = [column for column in COLUMNS if column in Settings._fields]


class Picture(NamedTuple):
    position: int
    """In the run, from 0."""
    row: Row
    copy: int
    """Which of its row's pictures it is, from 0."""
    name: str | None
    settings: Settings
    """With nothing left to choose."""


@dataclass(frozen=True)
class Order:
    """Any pass over it gives the same pictures, and holds only a few at a time."""

    manifest: Manifest
    command: Settings
    """What an empty cell takes. Its seed is that of picture 0."""
    copies: int
    file: JobFile | None

    def with_seed(self, seed: int) -> "Order":
        return replace(self, command=self.command._replace(seed=seed))

    def rows(self) -> Iterable[Row]:
        return self.file or [Row(1)]

    def place(self, row: Row) -> str:
        """The start of a message about it."""
        return f"{self.file.place(row.number)}: " if self.file else ""

    def settings(self, row: Row) -> Settings:
        """The row's cells over the command's options, over the bundle's defaults."""
        cells = {column: value for column in _SETTINGS if (value := getattr(row, column)) is not None}
        merged = self._defaults | cells
        if merged["prompt"] is None:
            raise RequestError("it has no prompt; write one, or give the command a prompt for such rows")
        if self.file:
            merged |= {name: self.file.folder / expand_home(cells[name]) for name in ("image", "mask") if name in cells}
        if merged["image"] is None:  # the command's mask and strength are for the rows that are edits
            merged |= {name: None for name in ("mask", "strength") if name not in cells}
            merged["size"] = merged["size"] or self._buckets[0]
        else:
            shape = size_of_picture(merged["image"], "image")
            merged["size"] = merged["size"] or nearest_bucket(shape, self._buckets)
            if merged["strength"] is None:
                merged["strength"] = default_strength(masked=bool(merged["mask"]))
        return Settings(**merged)

    def pictures(self) -> Iterator[Picture]:
        for index, row in enumerate(self.rows()):
            settings, first = self.settings(row), index * self.copies
            assert settings.seed is not None
            seed = settings.seed + first if row.seed is None else row.seed
            for copy in range(self.copies):
                name = f"{row.name}-{copy + 1}" if row.name and self.copies > 1 else row.name
                yield Picture(first + copy, row, copy, name, settings._replace(seed=seed + copy))

    def batches(self) -> Iterator[list[Picture]]:
        """A picture waits for others that can share its batch, so only the last batch of each kind is short."""
        waiting: dict[object, list[Picture]] = {}
        for picture in self.pictures():
            kind = picture.settings.size, picture.settings.steps, picture.settings.sampler
            waiting.setdefault(kind, []).append(picture)
            if len(waiting[kind]) == self.manifest.limits.max_batch:
                yield waiting.pop(kind)
        yield from waiting.values()

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        tolerance = self.manifest.tolerance if self.command.tolerance is None else self.command.tolerance
        return self.command._replace(tolerance=tolerance, sampler=self.command.sampler.lower())._asdict()

    @cached_property
    def _buckets(self) -> list[Size]:
        return [(bucket.width, bucket.height) for bucket in self.manifest.buckets]
