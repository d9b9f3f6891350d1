"""`tsubu-export inspect`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tsubu_export.cli import shared
from tsubu_export.cli.release_flags import ReleaseFlags, with_release_flags
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import MANIFEST
from tsubu_runtime.process.paths import expand_home


@with_release_flags
def inspect(
    release: ReleaseFlags,
    place: Annotated[str | None, typer.Argument(help="A bundle, or a release's folder or hub id.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Describes a bundle and the proof of its weights, or a release and the role that each name gives its tensor."""
    if place and _is_bundle(expand_home(place)):
        description = _describe(Bundle(place))
    else:
        shared.require_export_extra()
        from tsubu_export.release import open_release

        description = open_release(replace(release, source=place or release.source).options()).describe()
    if as_json:
        shared.print_json(description)
        return
    binding = description.pop("binding", None)
    shared.print_table(["", ""], [(name.replace("_", " "), _plain(value)) for name, value in description.items()])
    if binding:
        shared.print_table(["role", "tensor in the release"], binding.items())


def _is_bundle(folder: Path) -> bool:
    # A missing engines/small is a bundle that was never built, not a hub id to look up.
    return (folder / MANIFEST).exists() or (folder / ".tsubu-lock").exists() or folder.parent.name == "engines"


def _describe(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    for name in manifest.files:
        bundle.file(name)
    return {
        "bundle": str(bundle.folder),
        "format": manifest.format,
        "model": manifest.model.model_dump(include={"name", "snapshot", "hash"}),
        "source": {name: value for name, value in manifest.model.source.items() if value},
        "proof": manifest.model.proof or {"status": "none", "reason": "an earlier tsubu built this bundle"},
        "buckets": [f"{bucket.width}x{bucket.height}" for bucket in manifest.buckets],
        "samplers": list(manifest.samplers),
        "limits": manifest.limits.model_dump(),
        "targets": [
            target.model_dump(exclude={"stages"}, exclude_none=True) | {"verified": bool(target.verified_on)}
            for target in manifest.targets
        ],
        "bytes": sum(file.size for file in manifest.files.values()),
        "checksums": "ok",
    }


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_plain(item)}" for name, item in value.items() if item not in ((), []))
    if isinstance(value, list | tuple):
        return ("\n" if value and " " in _plain(value[0]) else " ").join(map(_plain, value))
    return value if isinstance(value, str) else json.dumps(value)
