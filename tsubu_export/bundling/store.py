"""The folder of a bundle while it is built.

Each part lives in `parts/<name>-<hash of all that it depends on>`, so a rebuild reuses what hasn't changed and
never writes to a file that the published bundle uses. Replacing the manifest publishes; until then the old bundle
is whole. Only files that a part's receipt lists are ever deleted.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import filelock
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

import tsubu_export
import tsubu_runtime
from tsubu_export.errors import BuildError
from tsubu_runtime.bundle.folder import describe_file, read_manifest, sealed
from tsubu_runtime.bundle.manifest import KIND, MANIFEST, BundlePath, File, Manifest, Record
from tsubu_runtime.errors import BundleError, NewerFormat

_RECEIPT = "part.json"
Report = Callable[[str], None]


class Part(Record):
    kind: Literal["tsubu-part"]
    files: dict[BundlePath, File]
    content: Any
    """What its writer wants the manifest to say."""


class Staging(Record):
    """Where a part's writer puts files now, and what the manifest will call them."""

    folder: Path
    prefix: str


@functools.cache
def _code_digest() -> str:
    """Other code may write other files from the same weights."""
    roots = [Path(package.__path__[0]) for package in (tsubu_export, tsubu_runtime)]
    return hashlib.sha256(
        b"".join(path.read_bytes() for root in roots for path in sorted(root.rglob("*.py")))
    ).hexdigest()


def _flush(path: Path) -> None:
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


class Store:
    def __init__(self, folder: Path, report: Report) -> None:
        self.folder, self._report = folder, report
        self._staging = folder / ".tsubu-staging"
        self.files: dict[str, File] = {}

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
            if KIND.encode() in path.read_bytes() or (path.stat().st_size == 0 and any(self._receipts())):
                return None
        raise BuildError(f"{path} is not a tsubu manifest, and building would replace it; choose another --out")

    def model_name(self) -> str | None:
        """Of the bundle that is there, even where the rest of its manifest is damaged."""
        if manifest := self.published():
            return manifest.model.name
        path = self.folder / MANIFEST
        found = re.search(rb'"model":\s*{\s*"name":\s*"(\w+)"', path.read_bytes()) if path.exists() else None
        return found[1].decode() if found else None

    def part(self, name: str, depends_on: Any, doing: str | None, write: Callable[[Staging], Any]) -> Part:
        recipe = json.dumps([_code_digest(), to_jsonable_python(depends_on)], sort_keys=True)
        prefix = f"parts/{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
        part = self._intact(prefix)
        if part is None:
            if doing:
                self._report(doing)
            part = self._write(prefix, write)
        self.files |= part.files
        return part

    def publish(self, manifest: Manifest) -> None:
        draft = self._fresh_staging() / MANIFEST
        draft.write_bytes(sealed(manifest))
        _flush(draft)
        draft.replace(self.folder / MANIFEST)
        self.discard_unpublished()

    def discard_unpublished(self) -> None:
        manifest = self.published()
        for folder, part in list(self._receipts()):
            if manifest is None or not part.files.keys() & manifest.files.keys():
                with contextlib.suppress(OSError):  # in use on Windows, or holding someone else's file
                    for name in [*(Path(name).name for name in part.files), _RECEIPT]:
                        (folder / name).unlink(missing_ok=True)
                    folder.rmdir()

    def _receipts(self) -> Iterator[tuple[Path, Part]]:
        for path in self.folder.glob(f"parts/*/{_RECEIPT}"):
            with contextlib.suppress(OSError, ValidationError):
                if not path.parent.is_symlink():
                    yield path.parent, Part.model_validate_json(path.read_bytes())

    def _intact(self, prefix: str) -> Part | None:
        with contextlib.suppress(OSError, ValidationError):
            part = Part.model_validate_json((self.folder / prefix / _RECEIPT).read_bytes())
            if all(describe_file(self.folder / name) == file for name, file in part.files.items()):
                return part
        return None

    def _fresh_staging(self) -> Path:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        return self._staging

    def _write(self, prefix: str, write: Callable[[Staging], Any]) -> Part:
        staging, final = self._fresh_staging(), self.folder / prefix
        content = to_jsonable_python(write(Staging(folder=staging, prefix=prefix)))
        paths = sorted(staging.iterdir())
        part = Part(kind="tsubu-part", files={f"{prefix}/{p.name}": describe_file(p) for p in paths}, content=content)
        (staging / _RECEIPT).write_text(part.model_dump_json(), encoding="utf-8")
        final.mkdir(parents=True, exist_ok=True)
        for path in [staging / _RECEIPT, *paths]:  # the receipt first, so that no file of ours goes unlisted
            _flush(path)
            path.replace(final / path.name)
        return part
