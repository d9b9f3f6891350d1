"""A bundle on the Hugging Face hub, as one commit's folder in the hub's own cache."""

import contextlib
import logging
import os
import re
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePath
from typing import Any

from tsubu_runtime.bundle.manifest import MANIFEST
from tsubu_runtime.errors import BundleError

type Advance = Callable[[int], object]
type Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a bundle's name and the bytes to fetch. What it gives is called with each count of bytes that arrives."""

_WORD = r"\w[\w.+-]*"
_NAME = re.compile(rf"hf://?({_WORD}/{_WORD})(?:@({_WORD}(?:/{_WORD})*))?/?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
logger = logging.getLogger("tsubu")


class NotCached(BundleError):
    """The hub is out of reach, and the cache lacks a file. It may have another target's."""


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Also one that has been through `Path`, which leaves a single slash."""
    return _text(name).startswith("hf:/")


def in_hub_cache(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def disable_telemetry() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # the variable is read once, perhaps before this call


class Repository:
    """The revision is looked up once, so every file comes from the same commit."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress | None = None) -> None:
        if not (parsed := _NAME.fullmatch(_text(name))):
            raise BundleError(f"{name} names no bundle on the hub; write hf://OWNER/NAME or hf://OWNER/NAME@REVISION")
        disable_telemetry()
        from huggingface_hub import constants

        self.id, self._revision = parsed[1], parsed[2] or "main"
        self.name = f"hf://{self.id}" + (f"@{parsed[2]}" if parsed[2] else "")
        self._progress, self._lock = progress, threading.Lock()
        self._cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        storage = self._cache / f"models--{self.id.replace('/', '--')}"
        self._ref = storage / "refs" / self._revision
        self._failure: Exception | None = None  # of the look-up; the cache then has to do
        self.commit = self._revision if _COMMIT.fullmatch(self._revision) else self._look_up()
        self.folder = storage / "snapshots" / self.commit
        self.fetch({MANIFEST: 0})
        if self._remembered() is None:
            self.remember()

    def fetch(self, sizes: Mapping[str, int], again: bool = False) -> None:
        """The files that the cache lacks. `again` replaces those that it has."""
        from huggingface_hub import hf_hub_download

        with self._lock:
            wanted = [name for name in sizes if again or not (self.folder / name).is_file()]
            if wanted and self._failure:
                raise NotCached(str(self._error(self._failure, wanted[0]))) from self._failure
            total = sum(sizes[name] for name in wanted)
            with self._progress(self.name, total) if self._progress and total else nullcontext(None) as advance:
                settings: dict[str, Any] = {"revision": self.commit, "cache_dir": self._cache, "force_download": again}
                for name in wanted:
                    try:
                        hf_hub_download(self.id, name, tqdm_class=_bar(advance), **settings)
                    except Exception as error:  # the client's transport errors share no base class across versions
                        raise self._error(error, name) from error

    def remember(self) -> None:
        """Makes this commit the one to use offline. Until its files are here, an earlier one serves better."""
        if self.commit not in (self._revision, self._remembered()):
            with contextlib.suppress(OSError):  # a read-only cache
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._cache / f".ref-{uuid.uuid4().hex}"
                draft.write_text(self.commit)
                draft.replace(self._ref)

    def _remembered(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if _COMMIT.fullmatch(commit := self._ref.read_text().strip()):
                return commit
        return None

    def _look_up(self) -> str:
        from huggingface_hub import HfApi, errors

        try:
            commit = str(HfApi().model_info(self.id, revision=self._revision, timeout=10).sha)
            if not _COMMIT.fullmatch(commit):
                raise ValueError("its answer names no commit")
        except Exception as error:
            if (cached := self._remembered()) is None:
                raise self._error(error, MANIFEST) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("using the cached %s, as %s", self.name, _explain(error, MANIFEST)[0])
            self._failure = error
            return cached
        return commit

    def _error(self, error: Exception, file: str) -> BundleError:
        return BundleError("can't fetch {} of {}: {}; {}".format(file, self.name, *_explain(error, file)))


def _explain(error: BaseException, file: str) -> tuple[str, str]:
    """The cause and the remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return "the repository is gated", "ask for access on its page, then run `hf auth login`"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "the hub has no such repository", "check its name, or run `hf auth login` if it is private"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision", "name a branch, a tag or a commit after the @"
        case errors.RemoteEntryNotFoundError() if file == MANIFEST:
            return "the repository is not a bundle", "if it is a release, `tsubu-export build --source` takes its id"
        case errors.RemoteEntryNotFoundError():
            return "the repository lacks that file", "its owner must upload the bundle's whole folder"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            return f"the hub answered HTTP {status}", "run `hf auth login`" if status in (401, 403) else "try later"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache has no whole copy", "open the bundle once without it"
        case OSError() if str(error).startswith("Consistency check failed"):
            return "the download was cut short", "try again"
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return f"the hub's cache can't be written ({error.strerror})", "free some space, or move it with HF_HOME"
    detail = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"the hub can't be reached ({detail})", "open the bundle once with a connection, and it then works offline"


def _bar(advance: Advance | None) -> Any:
    """A class for the client's progress bars, which counts and prints nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if advance:
                advance(int(n or 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """Without it, a Xet download counts its bytes twice: off the network, and onto the disk."""

    return Silent


def _text(name: str | os.PathLike[str]) -> str:
    return name.as_posix() if isinstance(name, PurePath) else os.fspath(name)
