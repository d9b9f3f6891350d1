"""Goes back from a bundle to the release that it was built from."""

from typing import Any

from pydantic import TypeAdapter

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime.bundle import Bundle


def reopen(bundle: Bundle, **moved: Any) -> Models:
    """`moved` overrides the recorded `source`, `vae` or `key_map` where it is not None."""
    recorded = bundle.manifest.model
    values = recorded.source | {name: value for name, value in moved.items() if value is not None}
    for place, revision in (("source", "revision"), ("vae", "vae_revision")):
        if moved.get(place):
            values[revision] = None
    release = open_release(TypeAdapter(ReleaseOptions).validate_python(values))
    if changed := [name for name, digest in recorded.digests.items() if release.digests[name] != digest]:
        raise ReleaseError(
            f"the release's {' and '.join(changed)} changed after {bundle.folder} was built; "
            "rebuild the bundle, or name the original with --source and --vae"
        )
    return Models(release)
