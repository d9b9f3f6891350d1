"""Finds the folders of a release: its EMA snapshot, its text encoder and its VAE."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.release import hub, licences
from tsubu_export.release.options import MODELS, ReleaseOptions
from tsubu_runtime.process.paths import expand_home

HUB_RELEASE = "nazunaex/tsubuDiT-beta"
DEMO_RELEASE = Path(__file__).parent.parent / "demo"

WEIGHTS, METADATA, INTEGRITY = "ema.safetensors", "metadata.json", "integrity.json"
ENCODER, ENCODER_WEIGHTS, ENCODER_CONFIG = "artifacts/qwen-truncated", "model.safetensors", "tsubudit-qwen.json"
VAE_WEIGHTS, VAE_CONFIG = "diffusion_pytorch_model.safetensors", "config.json"
GIVEN_VAE = "given by --vae"


@dataclass(frozen=True)
class Place:
    """A folder, with the source and revision that find it again."""

    folder: Path
    source: str
    revision: str | None = None


@dataclass(frozen=True)
class Folders:
    place: Place
    root: Path
    snapshot: Path
    step: int
    steps: tuple[int, ...]  # of all the model's snapshots


def find_release(options: ReleaseOptions) -> Folders:
    if options.model not in MODELS:
        raise ReleaseError(f"There is no model {options.model!r}. --model takes {', '.join(MODELS)}.")
    source = str(options.source or (DEMO_RELEASE if options.model == "demo" else HUB_RELEASE))
    listed: set[str] = set()  # the hub has snapshots that are not fetched

    def choose(files: list[str]) -> list[str]:
        listed.update(_listed_snapshots(files, options.model))
        return _needed(files, source, options)

    if (options.source is None and options.model != "demo") or hub.is_hub_id(source):
        remedy = "Give --source a downloaded copy of the release, or try the toolchain with --model demo."
        newest = options.snapshot is None
        folder = hub.fetch(source, options.revision, choose, remedy, newest)
        place = Place(folder, source, folder.name)
    else:
        place = _local(source, options.revision, "--source", "--revision")

    snapshots = _snapshots(place.folder, options.model)
    name = _choose_snapshot(snapshots, options, source)
    snapshot = snapshots[name]
    roots = [folder for folder in [snapshot, *snapshot.parents][:4] if (folder / ENCODER).is_dir()]
    if not roots:
        raise ReleaseError(f"The release at {source} lacks {ENCODER}/, the text encoder. Download that folder too.")
    other = snapshot.parent.parent.name
    if other in MODELS and other != options.model:
        raise ReleaseError(f"{source} holds the {other} model, not {options.model}. Use --model {other}.")
    return Folders(place, roots[0], snapshot, _step(name), tuple(sorted(map(_step, listed | snapshots.keys()))))


def find_vae(options: ReleaseOptions, layout: Folders, metadata: dict[str, Any]) -> tuple[Place, str]:
    """The VAE, and the reason why it is this one."""
    try:
        lock = metadata["model_lock"]["models"]["vae"]
        pinned, revision = str(lock["id"]), lock.get("revision")
    except (KeyError, TypeError):
        pinned, revision = "", None
    if options.vae is not None:
        source = str(options.vae)
        if not hub.is_hub_id(source):
            return _local_vae(source, options.vae_revision), GIVEN_VAE
        return fetch_vae(source, options.vae_revision or (revision if source == pinned else None)), GIVEN_VAE

    if layout.place.revision is None and options.vae_revision is None:
        for name in filter(None, [pinned, "vae"]):
            folder = Path(os.path.normpath(layout.root / name))
            if folder.is_relative_to(layout.root) and folder.is_dir():
                instead = f", not {pinned}" if pinned else ""
                reason = "pinned by the metadata" if name == pinned else f"the release's own vae/ folder{instead}"
                return _local_vae(str(folder), None), reason
    if not pinned:
        raise ReleaseError(f"{layout.snapshot / METADATA} names no VAE in model_lock.models.vae. Give one with --vae.")
    return fetch_vae(pinned, options.vae_revision or revision), "pinned by the metadata"


def fetch_vae(repository: str, revision: str | None) -> Place:
    def choose(files: list[str]) -> list[str]:
        if VAE_WEIGHTS not in files:
            raise ReleaseError(f"{repository} has no {VAE_WEIGHTS}, and only safetensors are read. Use --vae.")
        return [VAE_CONFIG, VAE_WEIGHTS, *licences.candidates(files)]

    folder = hub.fetch(repository, revision, choose, "Give --vae a downloaded copy of this VAE, or try --model demo.")
    return Place(folder, repository, folder.name)


def _local(source: str, revision: str | None, option: str, revision_option: str) -> Place:
    # Links stay unresolved: in a hub cache they lead out of the release's tree.
    folder = Path(os.path.normpath(expand_home(source).absolute()))
    if folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        raise ReleaseError(f"There is no folder {folder}. {option} takes a folder or a hub id such as owner/name.")
    if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
        commit = hub.cached_commit(folder, revision)
        if commit is None:
            raise ReleaseError(f"{folder} doesn't hold {revision or 'main'!r}. Name a commit with {revision_option}.")
        folder = commit
    elif revision is not None:
        raise ReleaseError(f"{revision_option} is for hub ids, and {folder} is a folder. Leave it out.")
    return Place(folder, str(folder))


def _local_vae(source: str, revision: str | None) -> Place:
    place = _local(source, revision, "--vae", "--vae-revision")
    inner = place.folder / "vae"
    if not (place.folder / VAE_WEIGHTS).exists() and inner.is_dir():
        return Place(inner, str(inner))
    if not (place.folder / VAE_WEIGHTS).exists() and any(place.folder.glob("*.bin")):
        raise ReleaseError(f"{place.folder} has no {VAE_WEIGHTS}, and only safetensors are read. Use --vae.")
    return place


def _snapshots(folder: Path, model: str) -> dict[str, Path]:
    """The snapshots at or under `folder`: a release, a model, its snapshots/ or one of them."""
    if (folder / WEIGHTS).exists() or _is_step(folder.name):
        return {folder.name: folder}
    for parent in (folder / model / "snapshots", folder / "snapshots", folder):
        if found := {path.name: path for path in parent.glob("snapshot-*") if path.is_dir() and _is_step(path.name)}:
            return found
    if others := [other for other in MODELS if (folder / other / "snapshots").is_dir() and other != model]:
        raise ReleaseError(f"{folder} has no snapshot of the {model} model. Download one, or use --model {others[0]}.")
    return {}


def _is_step(name: str) -> bool:
    return bool(re.fullmatch(r"snapshot-\d+", name))


def _step(name: str) -> int:
    return int(name.removeprefix("snapshot-")) if _is_step(name) else 0


def _choose_snapshot(names: Iterable[str], options: ReleaseOptions, source: str) -> str:
    steps = {_step(name): name for name in names}
    if not steps:
        raise ReleaseError(
            f"{source} has no {options.model}/snapshots/snapshot-*/{WEIGHTS}. Point --source at the release's top "
            "folder. Full training checkpoints are not read."
        )
    step = max(steps) if options.snapshot is None else options.snapshot
    if step not in steps:
        known = ", ".join(map(str, sorted(steps)))
        raise ReleaseError(f"{source} has no {options.model} snapshot at step {step}. --snapshot takes {known}.")
    return steps[step]


def _listed_snapshots(files: list[str], model: str) -> list[str]:
    parent, folders = PurePosixPath(model, "snapshots"), [PurePosixPath(file).parent for file in files]
    return [folder.name for folder in folders if folder.parent == parent and _is_step(folder.name)]


def _needed(files: list[str], source: str, options: ReleaseOptions) -> list[str]:
    snapshot = f"{options.model}/snapshots/{_choose_snapshot(_listed_snapshots(files, options.model), options, source)}"
    required = [f"{snapshot}/{WEIGHTS}", f"{snapshot}/{METADATA}", f"{ENCODER}/{ENCODER_WEIGHTS}"]
    required += [f"{ENCODER}/{ENCODER_CONFIG}", f"{ENCODER}/tokenizer/tokenizer_config.json"]
    if f"{ENCODER}/tokenizer/vocab.json" not in files:
        required.append(f"{ENCODER}/tokenizer/tokenizer.json")
    required += licences.candidates(files) + licences.candidates(files, ENCODER)
    hashes = (f"{snapshot}/{INTEGRITY}", f"{ENCODER}/{INTEGRITY}")
    tokenizer = re.compile(rf"{ENCODER}/tokenizer/[^/]+\.(json|txt)")
    return sorted({*required, *(file for file in files if file in hashes or tokenizer.fullmatch(file))})
