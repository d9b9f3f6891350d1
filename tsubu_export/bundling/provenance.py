"""Goes back from a bundle to the release that it was built from.

A bundle gets shared, so it holds no path of the machine that built it. Those stay in the user's cache folder.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.models import Models
from tsubu_export.release import Release, ReleaseOptions, files, open_release
from tsubu_export.release.reading import Reading
from tsubu_export.release.sources import DEMO_RELEASE, GIVEN_VAE
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.errors import BundleError

_PLACES = {"source": "revision", "vae": "vae_revision"}
_LOCAL = "local"  # lists the places that were folders
_READING = TypeAdapter(Reading)


def describe(release: Release) -> dict[str, Any]:
    """The options that open it again, less its folders."""
    folders = _folders(release)
    local = [place for place, folder in folders.items() if not Path(folder).is_relative_to(DEMO_RELEASE)]
    if "vae" in local and release.findings["vae_chosen"] != GIVEN_VAE:  # the release finds its own again
        local.remove("vae")
    return to_jsonable_python(release.options) | dict.fromkeys(folders) | {_LOCAL: local}


def remember(release: Release) -> None:
    with contextlib.suppress(OSError):  # with no writable cache, `verify` asks for them
        note = _note(release.model_hash)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(_folders(release)))


def save_reading(path: Path, reading: Reading) -> None:
    path.write_bytes(_READING.dump_json(reading))


def load_reading(path: Path) -> Reading:
    return _READING.validate_json(path.read_bytes())


def reopen(bundle: Bundle, **moved: Any) -> Models:
    """`moved` overrides the recorded `source`, `vae` or `key_map` where it is not None."""
    recorded = bundle.manifest.model
    values, local = dict(recorded.source), recorded.source.get(_LOCAL, [])
    with contextlib.suppress(OSError, ValueError):
        folders = json.loads(_note(recorded.hash).read_bytes())
        values |= {place: folder for place, folder in folders.items() if place in local and Path(folder).is_dir()}
    for name, value in moved.items():
        if value is not None:
            values |= {name: value} | ({_PLACES[name]: None} if name in _PLACES else {})
    if "source" in local and values["source"] is None:
        raise ReleaseError(f"{bundle.name} was built from a release in a folder; name that folder with --source")
    try:
        options = TypeAdapter(ReleaseOptions).validate_python(values)
        reading = load_reading(bundle.file(recorded.reading)) if recorded.reading else None
    except ValidationError:
        raise BundleError(f"{bundle.name} is damaged where it names its release; copy the bundle again") from None
    release = open_release(options)
    release = release.read_as(reading or release.reading)
    if changed := [name for name, digest in recorded.digests.items() if release.digests.get(name) != digest]:
        raise ReleaseError(
            f"the release's {' and '.join(changed)} changed after {bundle.name} was built; "
            "name the original with --source and --vae, or build a new bundle"
        )
    return Models(release)


def _folders(release: Release) -> dict[str, str]:
    options = vars(release.options)
    return {place: options[place] for place, revision in _PLACES.items() if options[revision] is None}


def _note(model_hash: str) -> Path:
    return platformdirs.user_cache_path("tsubu") / "releases" / f"{files.digest_of(model_hash)}.json"
