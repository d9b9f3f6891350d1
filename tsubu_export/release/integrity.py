"""Checks files against an integrity.json, whatever its layout, and against the hub's own hashes."""

import codecs
import hashlib
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.release.files import read_json

HASH = re.compile(r"(?:sha-?256[:=-] ?)?\b([0-9a-f]{64})\b", re.IGNORECASE)
NAME_FIELDS = ("path", "relative_path", "relpath", "file", "filename", "file_name", "rfilename", "name")
HASH_WORDS = re.compile(
    r"(^|[_. -])(sha[_-]?256(sums?)?|hash(es)?|(hex)?digests?|checksums?|hex|value|oid|lfs)(?![a-z])"
)


def check_hashes(listing: Path, digests: dict[Path, str]) -> list[Path]:
    """The files that `listing` vouches for. The first of `digests` is the weights. A mismatch is refused."""
    entries = list(_entries(read_json(listing), ""))
    vouched = []
    for index, (path, digest) in enumerate(digests.items()):
        actual = {digest, *_as_published(path)}
        unnamed = {value for label, value in entries if label in ("", "/weights") and index == 0}
        expected = _hashes_for(path, entries) or unnamed
        if wrong := expected - actual:
            raise ReleaseError(
                f"{path} fails its hash in {listing.name} (SHA-256 {digest[:12]}, expected {min(wrong)[:12]}): "
                f"it is damaged or was changed. If the change is yours, take its entry out of {listing.name} and pass "
                "--allow-missing-hashes. Otherwise move it aside and download it again."
            )
        if any(value in actual for _, value in entries):
            vouched.append(path)
    return vouched


def check_hub_hashes(digests: dict[Path, str]) -> list[Path]:
    """Of these files with their SHA-256, those that the hub's client has a hash for. A mismatch is refused."""
    recorded = {path: found for path in digests if (found := _hub_hash(path))}
    for path, expected in recorded.items():
        check_hub_hash(path, digests[path], expected)
    return list(recorded)


def check_hub_hash(path: Path, digest: str, expected: str) -> None:
    """The hub knows a large file by its SHA-256, and a small one by its Git object id."""
    if expected != digest and expected != _git_id(path, "sha1" if len(expected) == 40 else "sha256"):
        raise ReleaseError(
            f"{path} doesn't have the hash that the hub gave for it ({expected[:12]}): it is damaged or was "
            "changed. If the change is yours, copy the files to a plain folder and name that with --source or "
            "--vae. Otherwise fetch it again with `hf download --force-download`."
        )


def _git_id(path: Path, algorithm: str) -> str:
    start: Any = hashlib.new(algorithm, b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def _hub_hash(path: Path) -> str | None:
    """The client's cache names each file's blob after it, and `hf download --local-dir` writes it down."""
    found = ""
    if path.is_symlink() and path.readlink().parent.name == "blobs":
        found = path.readlink().name
    for root in path.parents[:4]:
        record = root / ".cache/huggingface/download" / f"{path.relative_to(root)}.metadata"
        if record.is_file():
            found = "".join(record.read_text(errors="replace").split()[1:2])  # a commit, the hash and a time
    return found if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", found) else None


def _entries(value: Any, label: str) -> Iterator[tuple[str, str]]:
    """Each SHA-256, with the nearest text that says what it is the hash of."""
    if isinstance(value, str) and (match := HASH.search(value)):
        yield HASH.sub("", value).strip(" *") or label, match[1].lower()
    elif isinstance(value, dict):
        names = [item for key, item in value.items() if key in NAME_FIELDS or str(item).endswith(".safetensors")]
        label = next((name for name in names if isinstance(name, str)), label)
        for key, child in value.items():
            if HASH.fullmatch(key) and isinstance(child, str):
                key, child = child, key
            name = HASH_WORDS.sub("", key.lower())
            yield from _entries(child, f"{label}/{name}" if name else label)
    elif isinstance(value, list):
        names = [item for item in value if isinstance(item, str) and not HASH.search(item)]
        for child in value:
            yield from _entries(child, names[0] if len(names) == 1 else label)


def _hashes_for(path: Path, entries: list[tuple[str, str]]) -> set[str]:
    """Of the entries with this file's name, those whose folders agree best with its own."""
    ranked: dict[tuple[int, bool], set[str]] = {}
    for label, value in entries:
        parts = PurePosixPath(label.lower().replace("\\", "/")).parts
        if parts and parts[-1] in (path.name, path.stem, path.name.replace(".", "_")):
            folders = zip(parts[-2::-1], path.parts[-2::-1], strict=False)
            shared = len([*takewhile(lambda pair: pair[0] == pair[1].lower(), folders)])
            # A bare "ema" may be another file's label, so the full name outranks it.
            ranked.setdefault((shared + (parts[-1] != path.stem), shared == len(parts) - 1), set()).add(value)
    return ranked[max(ranked)] if ranked else set()


def _as_published(path: Path) -> list[str]:
    """Git and editors add carriage returns or a BOM to JSON, which changes its hash and not its meaning."""
    if path.suffix != ".json":
        return []
    plain = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return [hashlib.sha256(text).hexdigest() for text in (plain, plain.replace(b"\n", b"\r\n"))]
