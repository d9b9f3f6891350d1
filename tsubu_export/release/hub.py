"""Fetches chosen files of a Hugging Face repository, or finds them in the hub's cache."""

import contextlib
import re
from collections.abc import Callable
from glob import escape
from pathlib import Path

import platformdirs

from tsubu_export.errors import ReleaseError
from tsubu_export.release.files import digest_of, file_digest
from tsubu_export.release.integrity import check_hub_hash
from tsubu_runtime.bundle.hub import disable_telemetry

type Chooser = Callable[[list[str]], list[str]]  # a repository's files -> those that are needed


def is_hub_id(text: str) -> bool:
    """`owner/name`, unless `owner` is a folder here: a mistyped path must not reach the network."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII)) and not Path(text).parent.is_dir()


def cached_commit(repository: Path, revision: str | None) -> Path | None:
    """The folder of `revision` in a cache's `models--owner--name` folder."""
    ref = repository / "refs" / (revision or "main")
    commits = list(repository.glob("snapshots/*"))
    if ref.is_file():
        revision = ref.read_text().strip()
    prefix = revision or ""  # a download by commit leaves no ref, so a lone commit stands for main
    matches = [commit for commit in commits if commit.name.startswith(prefix)]
    return matches[0] if len(matches) == 1 else None


def fetch(repository: str, revision: str | None, choose: Chooser, remedy: str, listing: bool = False) -> Path:
    """The cache folder that holds the chosen files. Its name is the commit.

    `listing` says that the choice depends on what else the repository has, so a partial cache is the last resort.
    """
    disable_telemetry()
    from huggingface_hub import HfApi, constants, snapshot_download

    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    cached = cached_commit(cache, revision)
    if cached is not None and not _holds(cached, choose):
        cached = None
    if cached is not None and cached.name == revision and not listing and _note(cached).exists():
        return cached
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=20, files_metadata=True)
        hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or []}
        needed = choose(list(hashes))
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[*map(escape, needed)]))
        for name in needed:
            # A link names its own hash, and is checked whenever it is opened. Some file systems have none.
            if folder.name == info.sha and (expected := hashes.get(name)) and not (folder / name).is_symlink():
                check_hub_hash(folder / name, file_digest(folder / name), expected)
        with contextlib.suppress(OSError):
            _note(folder).parent.mkdir(parents=True, exist_ok=True)
            _note(folder).touch()
        return folder
    except ReleaseError:
        raise
    except Exception as error:  # the client's transport errors share no base class across its versions
        if cached is None:
            raise ReleaseError(f"Can't fetch {repository}: {_cause(error, revision)}. {remedy}") from error
        return cached


def _note(folder: Path) -> Path:
    """Says that tsubu chose from that commit's whole listing. Another program's download leaves the licences out."""
    return platformdirs.user_cache_path("tsubu") / "fetched" / digest_of(str(folder))


def _holds(folder: Path, choose: Chooser) -> bool:
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    try:
        return set(choose(files)) <= set(files)
    except ReleaseError:
        return False


def _cause(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no revision {revision!r} of it"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        hint = "; if it is private or gated, run `hf auth login`" if status in (401, 403, 404) else ""
        return f"the hub refused with HTTP {status}{hint}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"the hub's cache can't be written ({error.strerror}); HF_HOME moves it"
    detail = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"the hub can't be reached ({detail}) and its cache lacks the files"
