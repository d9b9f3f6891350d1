"""Opens a bundle folder, and hands out its files only once their checksums hold."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from pydantic import ValidationError

from tsubu_runtime.bundle import versions
from tsubu_runtime.bundle.files import CheckedFile, Reader
from tsubu_runtime.bundle.manifest import FORMAT, KIND, MANIFEST, MAX_BYTES, File, Manifest, Table, Target
from tsubu_runtime.bundle.remedies import MEND
from tsubu_runtime.bundle.tokenizer import Tokenizer
from tsubu_runtime.errors import BundleError, NewerFormat
from tsubu_runtime.process.paths import expand_home

_STORAGE = {"float32": "<f4", "bfloat16": "<u2", "int32": "<i4"}
_BLANK_SEAL = "0" * 32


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


def sealed(manifest: Manifest) -> bytes:
    """The manifest's file. Its seal is the checksum of those bytes with zeros in the seal's place."""
    text = json.dumps({"seal": _BLANK_SEAL} | manifest.model_dump(mode="json"), indent=1).encode()
    return text.replace(_BLANK_SEAL.encode(), xxhash.xxh3_128_hexdigest(text).encode(), 1)


def _was_edited(text: bytes, seal: object) -> bool:
    if seal is None:
        return False
    return xxhash.xxh3_128_hexdigest(text.replace(str(seal).encode(errors="replace"), _BLANK_SEAL.encode(), 1)) != seal


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        with path.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES // 2**20} MiB")
        data = json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `tsubu-export build`, or name its folder"
        ) from None
    except OSError as error:
        raise BundleError(f"{path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged ({error}); {MEND}") from error
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise BundleError(f"{path} is not a tsubu manifest; name a folder that `tsubu-export build` wrote")
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise NewerFormat(
            f"{folder} has bundle format {data['format']}, newer than this tsubu's {FORMAT}; upgrade tsubu"
        )
    if features := versions.lacking_features(data):
        raise NewerFormat(f"{folder} requires {str(features[0])[:80]!r}, which this tsubu lacks; upgrade tsubu")
    known = versions.without_unknown(versions.from_format_1(data) if data.get("format") == 1 else data)
    if not known["targets"] and any(name.startswith("target") for name in known["skipped"]):
        raise NewerFormat(f"{folder} has no target that this tsubu knows ({known['skipped'][-1][:80]}); upgrade tsubu")
    try:
        manifest = Manifest.model_validate(known)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:200] or "its top"
        problem = "a path must stay inside the bundle" if first["type"] == "string_pattern_mismatch" else first["msg"]
        raise BundleError(f"{path} is damaged at {place}: {problem.removeprefix('Value error, ')}; {MEND}") from None
    if _was_edited(text, data.get("seal")):  # what the build verified is not what is here now
        targets = tuple(target.model_copy(update={"verified_on": ()}) for target in manifest.targets)
        return manifest.model_copy(update={"targets": targets})
    return manifest


class Bundle:
    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        """A build passes the manifest that it has not published yet."""
        self.folder = expand_home(folder).absolute()
        self.manifest = manifest or read_manifest(self.folder)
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
        if name not in self.manifest.files:
            raise self.damaged(f"it has no checksum for {name}")
        if name not in self._checked or self._checked[name].touched():
            self._checked[name] = CheckedFile(self.folder / name, self.manifest.files[name])
        return self._checked[name].path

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

    def _open(self, table: Table) -> tuple[Reader, np.dtype]:
        self.file(table.file)
        dtype = np.dtype(_STORAGE[table.dtype])
        if table.offset % dtype.itemsize:
            raise self.damaged(f"a table in {table.file} is not aligned")
        if table.offset + math.prod(table.shape) * dtype.itemsize > self.manifest.files[table.file].size:
            raise self.damaged(f"a table overruns {table.file}")
        return Reader(self._checked[table.file]), dtype

    def tables(self, tables: dict[str, Table]) -> dict[str, np.ndarray]:
        return {name: self.table(table) for name, table in tables.items()}
