"""Reads buckets, channel statistics and the model's stated sizes from JSON whose layout is undocumented."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.dit import DiTSpec
from tsubu_export.release.files import some, walk
from tsubu_export.release.options import Size

GRID = 32  # pixels to a token: the VAE's 16 times the patch's 2
LARGEST_SIDE = 4096
SIZE_TEXT = re.compile(r"(?<![\d.])w?(\d{2,5})\s*[x\u00d7*,_]\s*h?(\d{2,5})(?![\d.])", re.IGNORECASE)
HEIGHT_FIRST = re.compile(r"(?<![a-z])(h[^a-z]*x?[^a-z]*w|height[^a-z]*(x|by)?[^a-z]*width)(?![a-z])")
SIDE = re.compile(r"(?:(?:target|bucket|image|img|pixel)_)?(w|h|width|height)s?(?:_px)?")


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[Size, ...]
    origin: str


def read_buckets(metadata: dict[str, Any], typed: tuple[Size, ...] | None, path: Path) -> Buckets:
    found = _size_lists(metadata, "bucket") or _size_lists(metadata, "resolutions|sizes|aspect")
    # Under any other key, only the size that the card itself samples at marks a list as the buckets.
    found = found or [b for b in _size_lists(metadata, ".") if (512, 512) in b.sizes and len(b.sizes) > 2]
    # Counts for a split may leave buckets out, so a list that holds all the others is the list.
    everything = {size for buckets in found for size in buckets.sizes}
    for buckets in found:
        if set(buckets.sizes) == everything:
            return buckets
    if typed is None:
        cause = f"has lists that disagree ({some(b.origin for b in found)})" if found else "lists none in a known form"
        raise ReleaseError(f"The buckets are unknown: {path} {cause}. Name the sizes, as in --buckets 512x512,640x384.")
    if not typed or not all(map(_on_grid, typed)):
        raise ReleaseError(f"--buckets needs sides that are multiples of {GRID}, up to {LARGEST_SIDE}.")
    return Buckets(tuple(dict.fromkeys((width, height) for width, height in typed)), "--buckets")


def squarest(sizes: tuple[Size, ...]) -> Size:
    return min(sizes, key=lambda size: (max(size) / min(size), abs(size[0] * size[1] - 512 * 512), -size[0]))


def _on_grid(size: Size) -> bool:
    return all(0 < side <= LARGEST_SIDE and side % GRID == 0 for side in size)


def _size_lists(metadata: dict[str, Any], topic: str) -> list[Buckets]:
    """Every collection of sizes under a key that mentions `topic`."""
    found: list[Buckets] = []
    parents: dict[tuple[str, ...], Any] = {}
    taken: set[tuple[str, ...]] = set()
    for keys, value in walk(metadata):
        parents.setdefault(keys, value)
        origin = ".".join(keys)
        if not re.search(topic, origin.lower()) or any(keys[:end] in taken for end in range(len(keys) + 1)):
            continue
        siblings = parents[keys[:-1]].items() if isinstance(parents[keys[:-1]], dict) else ()
        notes = [str(note) for key, note in siblings if re.search("order|format|layout|axes", key.lower())]
        swap = bool(HEIGHT_FIRST.search(" ".join([origin, *notes]).lower()))
        if sizes := _collection(value, swap):
            taken.add(keys)
            found.append(Buckets(tuple(dict.fromkeys(sizes)), origin))
    return found


def _collection(value: Any, swap: bool) -> list[Size]:
    entries: list[Any] = []
    if isinstance(value, dict):
        sides = _sides(value)
        if sides and all(isinstance(side, list) for side in sides) and len(sides[0]) == len(sides[1]):
            entries = [{"w": width, "h": height} for width, height in zip(*sides, strict=True)]
        elif not sides:
            entries = [child if _size(child, swap) else key for key, child in value.items()]
    elif isinstance(value, list):
        entries = value
    elif isinstance(value, str) and re.fullmatch(r"\d+x\d+([,; ]+\d+x\d+)+", value):
        entries = re.findall(r"\d+x\d+", value)
    sizes = [size for entry in entries if (size := _size(entry, swap))]
    return sizes if len(sizes) == len(entries) else []


def _sides(record: dict[str, Any]) -> tuple[Any, Any] | None:
    sides = {match[1][0]: value for key, value in record.items() if (match := SIDE.fullmatch(key.lower()))}
    return (sides["w"], sides["h"]) if len(sides) == 2 else None


def _size(entry: Any, swap: bool) -> Size | None:
    if isinstance(entry, dict):
        if sides := _sides(entry):
            return _size(list(sides), swap=False)
        fields = [
            key for key in entry if re.fullmatch(r"(\w+_)?(size|resolution|shape|bucket|name|id|key|[wh]{2})", key)
        ]
        return _only({_size(entry[key], swap or key.endswith("hw")) for key in fields if "latent" not in key})
    if isinstance(entry, str) and (match := SIZE_TEXT.search(entry)):
        entry = list(match.groups())
    if isinstance(entry, list) and len(entry) == 3:  # with an id before the sides, or a count after them
        return _only({_size(entry[:2], swap), _size(entry[1:], swap)})
    if isinstance(entry, list) and len(entry) == 2 and all(re.fullmatch(r"\d{1,5}(\.0)?", str(n)) for n in entry):
        width, height = (int(float(side)) for side in (entry[::-1] if swap else entry))
        return (width, height) if _on_grid((width, height)) else None
    return None


def _only(readings: set[Size | None]) -> Size | None:
    readings.discard(None)
    return readings.pop() if len(readings) == 1 else None


def read_channels(document: dict[str, Any], key: str, channels: int, path: Path) -> tuple[float, ...]:
    """One finite number for each latent channel, from lists of any nesting under `key`."""
    places = [document[key]] if key in document else [value[key] for _, value in walk(document) if _has(value, key)]
    places = [child for place in places for child in (place.values() if isinstance(place, dict) else [place])]
    readings = {tuple(leaf for _, leaf in walk(place) if not isinstance(leaf, list | dict)) for place in places}
    usable = [
        values
        for values in readings
        if len(values) == channels and all(type(value) in (int, float) and math.isfinite(value) for value in values)
    ]
    if len(usable) != 1:
        cause = f"has no {key}" if readings <= {(None,)} else f"doesn't give {key} as one list of {channels} numbers"
        raise ReleaseError(f"{path} {cause}, and pictures would be wrong without it. Check --source and --vae.")
    return tuple(map(float, usable[0]))


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


def check_model_spec(metadata: dict[str, Any], spec: DiTSpec, path: Path) -> list[str]:
    """Refuses a model_spec that contradicts the tensors. Returns the fields that were recognised."""
    total, blocks = 2 * spec.depth + spec.middle_depth, "(depth|blocks|layers)"
    meanings = {
        r"hidden_(size|dim|width)|d_model|dim|width|(model|embed)_(dim|width)": [spec.width],
        r"(attention_)?heads": [spec.heads],
        r"head_(dim|size)": [spec.head_size],
        blocks: [spec.depth, 2 * spec.depth, total],  # of one side, of both, or of the whole
        rf"total_{blocks}": [total],
        rf"(in|input|out|output|down|up)_{blocks}": [spec.depth],
        rf"(mid|middle)_{blocks}": [spec.middle_depth],
        r"(ffn?|mlp|swiglu|intermediate)(_hidden)?_(size|dim|width)|ffn_hidden|mlp_hidden": [spec.ffn, 2 * spec.ffn],
        rf"(text_)?adapter_{blocks}": [spec.adapter_depth],
        r"(in|latent)_channels": [spec.channels],
        r"patch_size": [2],
        r"rope_(base|theta)": [10000],
    }
    stated = metadata.get("model_spec")
    recognised = []
    for field, value in stated.items() if isinstance(stated, dict) else ():
        for pattern, allowed in meanings.items():
            if type(value) in (int, float) and value > 0 and re.fullmatch(f"(num_|n_)?({pattern})", field.lower()):
                if value not in allowed:
                    raise ReleaseError(
                        f"{path} says model_spec.{field} = {value}, but the tensors and the model card give "
                        f"{' or '.join(map(str, allowed))}. Check that the snapshot's files belong together."
                    )
                recognised.append(field)
    return recognised
