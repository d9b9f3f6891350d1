"""Brings the manifest of an earlier or a later tsubu to what this one knows. Damage is left for the schema to name."""

import json
from importlib import resources
from typing import Any, get_args

from pydantic import ValidationError

from tsubu_runtime.bundle.contract import Stage
from tsubu_runtime.bundle.manifest import BACKENDS, PRECISIONS, TableType

type Json = dict[str, Any]

FEATURES: tuple[str, ...] = ()
"""What a bundle, a target, a probe or a call may list under `requires`. Nothing has been added to format 2."""


def from_format_1(data: Json) -> Json:
    """Format 1 had one contract, which it didn't write down, and one precision for a whole target."""

    def migrated(target: Any) -> Any:
        match target:
            case {"precision": precision, "stages": dict(stages)}:
                return target | {"stages": {name: {"files": stages[name], "precision": precision} for name in stages}}
        return target

    contract = json.loads(resources.files(__package__).joinpath("format1.json").read_bytes())
    return data | contract | {"targets": list(map(migrated, _items(data, "targets")))}


def lacking_features(entry: Json) -> list[Any]:
    return [feature for feature in _items(entry, "requires") if feature not in FEATURES]


def without_unknown(data: Json) -> Json:
    """Leaves out the stages, targets, probes and calls that only a later tsubu can read; `skipped` names some."""
    declared, loop = _members(data, "stages"), _members(data, "loop")
    needed = ["encoder", *_items(loop, "before"), *_items(loop, "body"), "decoder"]
    stages = {name: stage for name, stage in declared.items() if name in needed or _is_readable(stage)}
    skipped, targets = [f"stage {name}" for name in declared if name not in stages], []
    for target in _items(data, "targets"):
        own = _members(target, "stages")
        usable = {name: own[name] for name in own if name in stages and not _is_new(own[name], "precision", PRECISIONS)}
        if (
            _is_new(target, "backend", BACKENDS)
            or _is_new(target, "precision", PRECISIONS)
            or lacking_features(target)
            or any(name in stages and name in needed and name not in usable for name in own)
        ):
            skipped.append(f"target {target.get('backend')} {target.get('precision')}")
        else:
            targets.append(target | {"stages": usable} if own else target)
    probes = [probe for probe in _items(data, "probes") if not _is_new_probe(probe, tuple(stages))]
    calls = [call for call in _items(data, "calls") if not lacking_features(call)]
    return data | {"stages": stages, "targets": targets, "probes": probes, "calls": calls, "skipped": skipped}


def _is_new_probe(probe: Any, stages: tuple[str, ...]) -> bool:
    tables = [*_members(probe, "inputs").values(), *_members(probe, "outputs").values()]
    new_type = any(_is_new(table, "dtype", get_args(TableType)) for table in tables)
    return new_type or _is_new(probe, "stage", stages) or bool(lacking_features(probe))


def _is_new(entry: Any, key: str, known: tuple[str, ...]) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get(key), str) and entry[key] not in known


def _is_readable(stage: Any) -> bool:
    try:
        Stage.model_validate(stage)
    except ValidationError:
        return False
    return True


def _items(entry: Any, key: str) -> list[Any]:
    return entry[key] if isinstance(entry, dict) and isinstance(entry.get(key), list) else []


def _members(entry: Any, key: str) -> Json:
    return entry[key] if isinstance(entry, dict) and isinstance(entry.get(key), dict) else {}
