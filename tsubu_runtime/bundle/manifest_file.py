"""Reads and seals `manifest.json`."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from tsubu_runtime.bundle import versions
from tsubu_runtime.bundle.files import DamagedFile
from tsubu_runtime.bundle.manifest import FORMAT, KIND, MANIFEST, MAX_BYTES, Manifest
from tsubu_runtime.bundle.remedies import MEND
from tsubu_runtime.errors import BundleError, NewerFormat

_BLANK_SEAL = "0" * 32


def files_named(entry: Any, files: Container[str]) -> set[str]:
    """Those of a bundle's files that a piece of its manifest's JSON refers to."""
    if isinstance(entry, dict | list | tuple):
        items = entry.values() if isinstance(entry, dict) else entry
        return {name for item in items for name in files_named(item, files)}
    return {entry} if isinstance(entry, str) and entry in files else set()


def sealed(manifest: Manifest | dict[str, Any]) -> bytes:
    """The manifest's file. Its seal is the checksum of those bytes with zeros in the seal's place."""
    data = manifest.model_dump(mode="json") if isinstance(manifest, Manifest) else manifest
    blank = {"seal": _BLANK_SEAL}
    text = json.dumps(blank | data | blank, indent=1).encode()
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
        raise DamagedFile(f"{path} is damaged ({error}); {MEND}") from error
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
        raise DamagedFile(f"{path} is damaged at {place}: {problem.removeprefix('Value error, ')}; {MEND}") from None
    if _was_edited(text, data.get("seal")):  # what the build verified is not what is here now
        targets = tuple(target.model_copy(update={"verified_on": ()}) for target in manifest.targets)
        return manifest.model_copy(update={"targets": targets})
    return manifest
