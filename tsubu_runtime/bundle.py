"""Opens a bundle folder, and hands out its files only once their checksums hold."""

import hashlib
import json
import math
import os
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from pydantic import ValidationError

from tsubu_runtime.errors import BundleError, NewerFormat
from tsubu_runtime.manifest import FORMAT, KIND, MANIFEST, File, Manifest, Stage, Table, Target
from tsubu_runtime.text import Tokenizer

_STORAGE = {"float32": "<f4", "bfloat16": "<u2", "int32": "<i4"}
_BLANK_SEAL = "0" * 32
_MEND = "copy the bundle again, or rebuild it with `tsubu-export build`"


def describe_file(path: Path) -> File:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    return File(size=path.stat().st_size, xxh3=digest)


def widen(values: np.ndarray) -> np.ndarray:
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
        text = path.read_bytes()
        data = json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `tsubu-export build`, or name its folder"
        ) from None
    except OSError as error:
        raise BundleError(f"{path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged ({error}); {_MEND}") from error
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise BundleError(f"{path} is not a tsubu manifest; name a folder that `tsubu-export build` wrote")
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise NewerFormat(
            f"{folder} has bundle format {data['format']}, newer than this tsubu's {FORMAT}; upgrade tsubu"
        )
    try:
        manifest = Manifest.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "a path must stay inside the bundle" if first["type"] == "string_pattern_mismatch" else first["msg"]
        raise BundleError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {problem}; {_MEND}") from None
    if _was_edited(text, data.get("seal")):  # what the build verified is not what is here now
        targets = tuple(target.model_copy(update={"verified_on": ()}) for target in manifest.targets)
        return manifest.model_copy(update={"targets": targets})
    return manifest


class Bundle:
    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        """A build passes the manifest that it has not published yet."""
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = manifest or read_manifest(self.folder)
        self._checked: set[str] = set()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file(self.manifest.tokenizer), self.manifest.eos_id)

    def file(self, name: str) -> Path:
        path, expected = self.folder / name, self.manifest.files.get(name)
        if name in self._checked:
            return path
        if expected is None:
            raise BundleError(f"{self.folder / MANIFEST} is damaged: it has no checksum for {name}; {_MEND}")
        try:
            if (size := path.stat().st_size) != expected.size:
                raise BundleError(f"{path} is damaged: it has {size} bytes, not {expected.size}; {_MEND}")
            if describe_file(path) != expected:
                raise BundleError(f"{path} is damaged: its checksum differs from the manifest's; {_MEND}")
        except OSError as error:
            raise BundleError(f"{path} can't be read ({error.strerror}); {_MEND}") from error
        self._checked.add(name)
        return path

    def stage(self, target: Target, stage: Stage) -> Path:
        main, *_ = map(self.file, target.stages[stage])
        return main

    def table(self, table: Table) -> np.ndarray:
        """A read-only view of the file. BF16 comes as its bit patterns; see `widen`."""
        path, dtype = self.file(table.file), np.dtype(_STORAGE[table.dtype])
        if table.offset + math.prod(table.shape) * dtype.itemsize > self.manifest.files[table.file].size:
            raise BundleError(f"{self.folder / MANIFEST} is damaged: a table overruns {table.file}; {_MEND}")
        return np.asarray(np.memmap(path, dtype, "r", table.offset, table.shape))

    def tables(self, tables: dict[str, Table]) -> dict[str, np.ndarray]:
        return {name: self.table(table) for name, table in tables.items()}
