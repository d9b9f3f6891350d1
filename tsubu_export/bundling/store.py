"""The folder of a bundle while it is built.

A part's receipt is named after all that shapes it, so a rebuild reuses what hasn't changed. Its files are named after
their contents, so a build never writes to one that the published bundle uses. Replacing the manifest publishes; until
then the old bundle is whole. A part that a sibling bundle has is taken from there.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from pydantic_core import to_jsonable_python

from tsubu_export.bundling.code import code_digest
from tsubu_export.bundling.names import FILES, is_built, stored_name
from tsubu_export.bundling.receipts import RECEIPTS, Part, delete_unused, read_receipt, receipts
from tsubu_export.bundling.siblings import share
from tsubu_export.errors import BuildError
from tsubu_runtime.bundle.folder import describe_file
from tsubu_runtime.bundle.hub import in_hub_cache, is_hub_name
from tsubu_runtime.bundle.manifest import KIND, MANIFEST, File, Manifest
from tsubu_runtime.bundle.manifest_file import read_manifest, sealed
from tsubu_runtime.errors import BundleError, NewerFormat
from tsubu_runtime.process.paths import expand_home

type Report = Callable[[str], None]
logger = logging.getLogger("tsubu")


def local_folder(out: Path) -> Path:
    """A place for a new bundle, as the user typed it."""
    if is_hub_name(out) or in_hub_cache(expand_home(out).absolute()):
        raise BuildError("a bundle can't be written to the hub or its cache; name a folder, and `hf upload` that")
    return expand_home(out)


def flush(path: Path) -> None:
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


class Store:
    def __init__(self, folder: Path, report: Report) -> None:
        self.folder, self._report = folder, report
        self._staging = folder / ".tsubu-staging"
        self._current: dict[str, Path] = {}  # the receipt of each part that this build has asked for
        self.siblings: list[Path] = []
        """Bundles whose parts it may take."""
        self._damaged: set[Path] = set()  # among the siblings' files

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, report: Report) -> Iterator["Store"]:
        store = cls(folder, report)
        try:
            store.published()
            folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / ".tsubu-lock")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                report(f"Waiting for another build of {folder}")
                lock.acquire()
            try:
                yield store
            finally:
                shutil.rmtree(store._staging, ignore_errors=True)
                lock.release()
                for path in sorted(store._damaged):
                    logger.warning("%s is damaged; repeat the build that made that bundle", path)
        except OSError as error:
            raise BuildError(
                f"can't write the bundle to {folder}: {error}. Free some space or choose another --out; "
                "a bundle that was there is unchanged"
            ) from error

    def published(self) -> Manifest | None:
        """None when there is none, or ours is damaged. Someone else's manifest, or a newer one, stops the build."""
        path = self.folder / MANIFEST
        if not path.exists():
            return None
        try:
            return read_manifest(self.folder)
        except NewerFormat:
            raise
        except BundleError:
            if KIND.encode() in path.read_bytes() or (path.stat().st_size == 0 and any(receipts(self.folder))):
                return None
        raise BuildError(f"{path} is not a tsubu manifest, and building would replace it; choose another --out")

    def model_name(self) -> str | None:
        """Of the bundle that is there, even where the rest of its manifest is damaged."""
        if manifest := self.published():
            return manifest.model.name
        path = self.folder / MANIFEST
        found = (
            re.search(rb'"model":\s*{\s*"name":\s*"((?:[^"\\]|\\.)+)"', path.read_bytes()) if path.exists() else None
        )
        with contextlib.suppress(ValueError):
            return json.loads(b'"%s"' % found[1]) if found else None
        return None

    def part(self, name: str, inputs: Any, doing: str | None, write: "partial[Any]") -> Part:
        """`inputs` is all that shapes it, besides the code that `write` can reach.

        `write` gets an empty folder as its last argument. In what it returns, it names its files as they are there.
        """
        code = code_digest(f"{write.func.__module__}.{write.func.__name__}")
        recipe = json.dumps([code, to_jsonable_python(inputs)], sort_keys=True)
        self._current[name] = receipt = self._receipt(name, recipe.encode())
        part = read_receipt(receipt)
        if part and not self._lacking(part):
            return part
        if part := self._borrow(receipt):
            return part
        if doing:
            self._report(doing)
        return self._write(receipt, write)

    def holds(self, name: str, file: File) -> bool:
        return _is(self.folder / name, file)

    def publish(self, manifest: Manifest) -> None:
        self._adopt_published()
        with contextlib.suppress(FileExistsError), (self.folder / ".gitignore").open("x") as stream:
            stream.write("/.tsubu-*\n")  # `hf upload` follows it too
        self._put(self.folder / MANIFEST, sealed(manifest))
        delete_unused(self.folder, manifest.files)
        for receipt, part in list(receipts(self.folder)):
            superseded = self._current.get(receipt.name.partition(".")[0], receipt) != receipt
            if superseded and all(name in manifest.files or not (self.folder / name).exists() for name in part.files):
                with contextlib.suppress(OSError):
                    receipt.unlink()

    def discard_unpublished(self) -> None:
        manifest = self.published()
        delete_unused(self.folder, manifest.files if manifest else ())

    def _adopt_published(self) -> None:
        """A bundle that was packed or downloaded comes without receipts."""
        listed = {name for _, part in receipts(self.folder) for name in part.files}
        old = self.published()
        if unlisted := {name: file for name, file in (old.files if old else {}).items() if name not in listed}:
            text = Part(kind="tsubu-part", files=unlisted, content=None).model_dump_json().encode()
            self._put(self._receipt("adopted", text), text)

    def _receipt(self, name: str, recipe: bytes) -> Path:
        return self.folder / RECEIPTS / f"{name}.{hashlib.sha256(recipe).hexdigest()[:16]}.json"

    def _fresh_staging(self) -> Path:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        return self._staging

    def _write(self, receipt: Path, write: Callable[[Path], Any]) -> Part:
        staging = self._fresh_staging()
        content = to_jsonable_python(write(staging))
        names = {path.name: stored_name(path) for path in sorted(staging.iterdir())}
        files = {name: describe_file(staging / draft) for draft, name in names.items()}
        part = Part(kind="tsubu-part", files=files, content=_renamed(content, names))
        written, lacking = {name: staging / draft for draft, name in names.items()}, self._lacking(part)
        return self._keep(receipt, part, {name: self._shared(name, files[name]) or written[name] for name in lacking})

    def _borrow(self, receipt: Path) -> Part | None:
        offers = (read_receipt(sibling / RECEIPTS / receipt.name) for sibling in self.siblings)
        if (part := next(filter(None, offers), None)) is None or not all(map(is_built, part.files)):
            return None
        self._fresh_staging()
        lacking = self._lacking(part)
        drafts = {name: draft for name in lacking if (draft := self._shared(name, part.files[name]))}
        return self._keep(receipt, part, drafts) if len(drafts) == len(lacking) else None

    def _lacking(self, part: Part) -> list[str]:
        """The others stay as they are: a runtime that is loading one would take a new copy for damage."""
        return [name for name, file in part.files.items() if not self.holds(name, file)]

    def _shared(self, name: str, file: File) -> Path | None:
        """A sibling's file, staged. It is checked once it is ours, since the sibling may change at any time."""
        draft = self._staging / Path(name).name
        for source in (sibling / name for sibling in self.siblings):
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)
                share(source, draft)
                if _is(draft, file):
                    return draft
                self._damaged.add(source)
        return None

    def _keep(self, receipt: Path, part: Part, drafts: dict[str, Path]) -> Part:
        self._put(receipt, part.model_dump_json().encode())  # first, so that no file of ours goes unlisted
        (self.folder / FILES).mkdir(exist_ok=True)
        for name, draft in drafts.items():
            if draft.stat().st_nlink == 1:  # a sibling's is on the disk already, and may be read-only
                flush(draft)
            draft.replace(self.folder / name)
        return part

    def _put(self, path: Path, text: bytes) -> None:
        self._staging.mkdir(exist_ok=True)
        draft = self._staging / ".draft"
        draft.write_bytes(text)
        flush(draft)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)


def _is(path: Path, file: File) -> bool:
    try:
        return describe_file(path) == file
    except OSError:
        return False


def _renamed(content: Any, names: dict[str, str]) -> Any:
    if isinstance(content, dict):
        return {key: _renamed(value, names) for key, value in content.items()}
    if isinstance(content, list):
        return [_renamed(value, names) for value in content]
    return names.get(content, content) if isinstance(content, str) else content
