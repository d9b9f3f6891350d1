"""Goes back from a bundle to the release that it was built from.

A bundle gets shared, so it holds no path of the machine that built it. Those stay in the user's cache folder.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.models import Models
from tsubu_export.release import Release, ReleaseOptions, files, open_release
from tsubu_export.release.adapters import split_scale
from tsubu_export.release.reading import Reading
from tsubu_export.release.sources import DEMO_RELEASE, GIVEN_VAE
from tsubu_export.release.tuning import TUNED_PARTS
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import Model
from tsubu_runtime.errors import BundleError

_PLACES = {"source": "revision", "vae": "vae_revision"}
_OWN_FILES = {"weights": "--weights", "loras": "--lora"}
_LOCAL = "local"  # lists the options that named paths
_READING = TypeAdapter(Reading)


def describe(release: Release) -> dict[str, Any]:
    """The options that open it again, less its folders. The user's own files keep just their names."""
    folders = _folders(release)
    local = [place for place, folder in folders.items() if not Path(folder).is_relative_to(DEMO_RELEASE)]
    if "vae" in local and release.findings["vae_chosen"] != GIVEN_VAE:  # the release finds its own again
        local.remove("vae")
    own = {option: _file_names(value) for option, value in _own_files(release).items()}
    return to_jsonable_python(release.options) | dict.fromkeys(folders) | own | {_LOCAL: [*local, *own]}


def remember(release: Release) -> None:
    with contextlib.suppress(OSError):  # with no writable cache, `verify` asks for them
        note = _note(release.model_hash)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(_folders(release) | _own_files(release)))


def is_of_other_files(model: Model, release: Release) -> bool:
    """Whether a bundle has other weights or adapters than the release, and not just earlier ones of the same paths."""
    if all(model.digests.get(part) == release.digests.get(part) for part in TUNED_PARTS):
        return False
    with contextlib.suppress(OSError, ValueError):
        noted, own = json.loads(_note(model.hash).read_bytes()), to_jsonable_python(_own_files(release))
        return any(noted.get(option) != own.get(option) for option in _OWN_FILES)
    return True


def save_reading(path: Path, reading: Reading) -> None:
    path.write_bytes(_READING.dump_json(reading))


def load_reading(path: Path) -> Reading:
    return _READING.validate_json(path.read_bytes())


def reopen(bundle: Bundle, **moved: Any) -> Models:
    """`moved` overrides the recorded `source`, `vae`, `key_map`, `weights` or `loras` where it is not None."""
    recorded = bundle.manifest.model
    values, local = dict(recorded.source), recorded.source.get(_LOCAL, [])
    values |= {option: None for option in _OWN_FILES if option in local}
    with contextlib.suppress(OSError, ValueError, ReleaseError):
        noted = json.loads(_note(recorded.hash).read_bytes())
        values |= {place: found for place, found in noted.items() if place in local and _is_there(found)}
    for name, value in moved.items():
        if value is not None:
            values |= {name: value} | ({_PLACES[name]: None} if name in _PLACES else {})
    if "source" in local and values["source"] is None:
        raise ReleaseError(f"{bundle.name} was built from a release in a folder; name that folder with --source")
    for option, flag in _OWN_FILES.items():
        if option in local and values[option] is None:
            built_with = " ".join(f"{flag} {name}" for name in _each(recorded.source[option]))
            raise ReleaseError(f"{bundle.name} was built with {built_with}; pass that again, with today's path")
    try:
        options = TypeAdapter(ReleaseOptions).validate_python(values)
        reading = load_reading(bundle.file(recorded.reading)) if recorded.reading else None
    except ValidationError:
        raise BundleError(f"{bundle.name} is damaged where it names its release; copy the bundle again") from None
    release = open_release(options)
    release = release.read_as(reading or release.reading)
    changed = [name for name in recorded.digests if release.digests.get(name) != recorded.digests[name]]
    if own := [name for name in TUNED_PARTS if release.digests.get(name) != recorded.digests.get(name)]:
        raise ReleaseError(
            f"the {' and '.join(own)} are not those that {bundle.name} was built with; "
            "name the originals with --weights and --lora, in the same order and at the same scales"
        )
    if changed:
        raise ReleaseError(
            f"the release's {' and '.join(changed)} changed after {bundle.name} was built; "
            "name the original with --source and --vae, or build a new bundle"
        )
    return Models(release)


def _folders(release: Release) -> dict[str, str]:
    options = vars(release.options)
    return {place: options[place] for place, revision in _PLACES.items() if options[revision] is None}


def _own_files(release: Release) -> dict[str, Any]:
    return {option: value for option in _OWN_FILES if (value := getattr(release.options, option))}


def _each(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _file_names(value: str | Sequence[str]) -> str | list[str]:
    return Path(value).name if isinstance(value, str) else [Path(each).name for each in value]


def _is_there(value: str | Sequence[str]) -> bool:
    return all(split_scale(each)[0].exists() for each in _each(value))


def _note(model_hash: str) -> Path:
    return platformdirs.user_cache_path("tsubu") / "releases" / f"{files.digest_of(model_hash)}.json"
