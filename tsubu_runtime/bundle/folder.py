"""Opens a bundle folder, and hands out its files only once their checksums hold."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from tsubu_runtime.bundle import hub
from tsubu_runtime.bundle.files import BlockReader, CheckedFile, DamagedFile
from tsubu_runtime.bundle.manifest import MANIFEST, Embeddings, File, Manifest, Size, Table, Target
from tsubu_runtime.bundle.manifest_file import files_named, read_manifest
from tsubu_runtime.bundle.remedies import MEND
from tsubu_runtime.bundle.tokenizer import Tokenizer
from tsubu_runtime.errors import BundleError
from tsubu_runtime.process.paths import expand_home

_STORAGE = {"float32": "<f4", "bfloat16": "<u2", "int32": "<i4", "int8": "i1"}
logger = logging.getLogger("tsubu")


def describe_file(path: Path) -> File:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    return File(size=path.stat().st_size, xxh3=digest)


def bf16_to_fp32(values: np.ndarray) -> np.ndarray:
    """BF16 bit patterns to FP32."""
    return (values.astype(np.uint32) << 16).view(np.float32)


def find_bundle() -> Path:
    """The bundle that the commands use when none is named: a real model before the demo."""
    built = sorted(path.parent for path in Path("engines").glob(f"*/{MANIFEST}"))
    for choice in ("small", "base"):
        if Path("engines", choice) in built:
            return Path("engines", choice)
    built = [path for path in built if path.name != "demo"] or built
    if len(built) == 1:
        return built[0]
    if built:
        raise BundleError(f"there are several bundles; choose one with --engines: {', '.join(map(str, built))}")
    raise BundleError(
        "there is no bundle under ./engines; make one with `tsubu-export build`, or name one with --engines"
    )


class Bundle:
    def __init__(
        self, name: str | os.PathLike[str], manifest: Manifest | None = None, progress: hub.Progress | None = None
    ) -> None:
        """`name` is a folder, or `hf://OWNER/NAME[@REVISION]`. A build passes the manifest that it hasn't published."""
        self._hub = hub.Repository(name, progress) if hub.is_hub_name(name) else None
        self.folder = self._hub.folder if self._hub else expand_home(name).absolute()
        self.name = self._hub.name if self._hub else str(self.folder)
        self.address = f"hf://{self._hub.id}@{self._hub.commit}" if self._hub else self.name
        """What opens the same bundle in another process."""
        self.manifest: Manifest = manifest or self._intact(MANIFEST, lambda: read_manifest(self.folder))
        self.expected_size: Size = self.manifest.buckets[0].width, self.manifest.buckets[0].height
        """The bucket for a back end to get ready for as it loads."""
        self._checked: dict[str, CheckedFile] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self.loading([self.manifest.tokenizer]) as (path,):
            try:
                return Tokenizer(path, self.manifest.eos_id)
            except ValueError as error:
                raise self.damaged(f"{path.name} is no tokenizer ({error})") from error

    def damaged(self, problem: str) -> BundleError:
        return BundleError(f"{self.folder / MANIFEST} is damaged: {problem}; {MEND}")

    def file(self, name: str) -> Path:
        return self._check(name, recall=False).path

    def hold(self, name: str) -> BlockReader:
        """For a file that may be read later, or never. Damage is found now, without always reading it."""
        return BlockReader(self._check(name, recall=True))

    def _check(self, name: str, recall: bool) -> CheckedFile:
        if name not in self.manifest.files:
            raise self.damaged(f"it has no checksum for {name}")
        known = self._checked.get(name)
        if known is None or known.touched() or not (recall or known.was_read):
            self.download([name])
            self._checked[name] = self._intact(
                name, lambda: CheckedFile(self.folder / name, self.manifest.files[name], recall)
            )
        return self._checked[name]

    def check(self) -> list[str]:
        """Checks every file, or those of a hub's bundle that have been fetched, and names them."""
        names = [name for name in self.manifest.files if not self._hub or (self.folder / name).is_file()]
        for name in names:
            self.file(name)
        return names

    def download(self, names: Iterable[str]) -> None:
        """Those that aren't here yet, if the bundle is on the hub."""
        if self._hub:
            self._hub.fetch({name: self.manifest.files[name].size for name in names})

    def prepare(self, target: Target) -> None:
        """Fetches all that the target can need, its optional stages too, so that it then works offline."""
        if self._hub:
            shared = self.manifest.model_dump(exclude={"targets", "files", "embeddings"})
            own = target.model_dump(exclude={"eight_bits": {"calibration"}})
            needs = [shared, own, self.manifest.embeddings_for(target).file]
            self.download(sorted(files_named(needs, self.manifest.files)))
            self._hub.remember()

    def _intact[Read](self, name: str, read: Callable[[], Read]) -> Read:
        """A download that is damaged, on its way or since, is made once more."""
        try:
            return read()
        except DamagedFile:
            if not self._hub:
                raise
        logger.warning("%s of %s is damaged in the cache, so it is fetched again", name, self.name)
        self._hub.fetch({name: 0 if name == MANIFEST else self.manifest.files[name].size}, again=True)
        try:
            return read()
        except DamagedFile as error:
            raise BundleError(
                f"{name} of {self.name} is damaged, also when it is fetched again; "
                "try another connection or revision, or ask its owner to upload it again"
            ) from error

    def stage(self, target: Target, stage: str) -> Path:
        main, *_ = map(self.file, target.stages[stage].files)
        return main

    @contextmanager
    def loading(self, names: Sequence[str]) -> Iterator[list[Path]]:
        """For a library that reads files by their paths. Whatever it makes of one that changes meanwhile is void."""
        paths = list(map(self.file, names))
        checked = [self._checked[name] for name in names]
        try:
            yield paths
        finally:
            for file in checked:
                if file.touched():
                    raise file.changed()

    def table(self, table: Table) -> np.ndarray:
        """A read-only copy. BF16 comes as its bit patterns; see `bf16_to_fp32`."""
        reader, dtype = self._open(table)
        return reader.read(table.offset, dtype, math.prod(table.shape)).reshape(table.shape)

    def rows(self, table: Table) -> Callable[[Sequence[int]], np.ndarray]:
        """Looks rows up in a table that stays in its file."""
        (reader, dtype), (count, width) = self._open(table), table.shape
        too_short = str(self.damaged(f"a table in {table.file} has only {count} rows"))

        def look_up(rows: Sequence[int]) -> np.ndarray:
            if max(rows) >= count:
                raise BundleError(too_short)
            return np.stack([reader.read(table.offset + row * width * dtype.itemsize, dtype, width) for row in rows])

        return look_up

    def embeddings(self, table: Embeddings) -> Callable[[Sequence[int]], np.ndarray]:
        """Looks tokens up, and gives their rows in FP32."""
        rows = self.rows(table)
        if table.scales is None:
            return lambda ids: bf16_to_fp32(rows(ids))
        scales = self.rows(table.scales)
        return lambda ids: rows(ids) * scales(ids)

    def _open(self, table: Table) -> tuple[BlockReader, np.dtype]:
        reader, dtype = self.hold(table.file), np.dtype(_STORAGE[table.dtype])
        if table.offset % dtype.itemsize:
            raise self.damaged(f"a table in {table.file} is not aligned")
        if table.offset + math.prod(table.shape) * dtype.itemsize > self.manifest.files[table.file].size:
            raise self.damaged(f"a table overruns {table.file}")
        return reader, dtype

    def tables(self, tables: dict[str, Table]) -> dict[str, np.ndarray]:
        return {name: self.table(table) for name, table in tables.items()}
