"""Finds the trained sizes in metadata whose layout is undocumented."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.release.files import some, walk
from tsubu_export.release.options import Size

GRID = 32  # pixels to a token: the VAE's 16 times the patch's 2
LARGEST_SIDE = 4096
CARDS_COUNT = 19
SIZE_TEXT = re.compile(r"(?<![\d.])w?(\d{2,5})\s*[x\u00d7*,_]\s*h?(\d{2,5})(?![\d.])", re.IGNORECASE)
HEIGHT_FIRST = re.compile(r"(?<![a-z])(h[^a-z]*x?[^a-z]*w|height[^a-z]*(x|by)?[^a-z]*width)(?![a-z])")
SIDE = re.compile(r"(?:(?:target|bucket|image|img|pixel)_)?(w|h|width|height)s?(?:_px)?")


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[Size, ...]
    origin: str


def read_buckets(metadata: dict[str, Any], typed: tuple[Size, ...] | None, path: Path) -> Buckets:
    """`typed` stands in where no list can be trusted."""
    if typed is not None and not (typed and all(map(_on_grid, typed))):
        raise ReleaseError(f"--buckets needs sides that are multiples of {GRID}, up to {LARGEST_SIDE}.")
    by_topic = [_size_lists(metadata, topic) for topic in ("bucket", "resolutions|sizes|aspect")]
    # Under any other key, only the size that the card itself samples at marks a list as the buckets.
    by_topic.append([b for b in _size_lists(metadata, ".") if (512, 512) in b.sizes and len(b.sizes) > 2])
    scaled = [[b for each in lists if (b := _as_listed(each) or _halved(each))] for lists in by_topic]
    # A data set's prototypes can include buckets that the model was never trained on.
    own = [[b for b in lists if not re.search("proto|1024", b.origin.lower())] for lists in scaled]
    whole = [[b for b in lists if len(b.sizes) == CARDS_COUNT] for lists in own]
    ranked = [*whole, *own, *scaled, *([*filter(None, map(_of_another_scale, lists))] for lists in by_topic)]
    # A list of one or two, such as the sizes of previews, comes last.
    found = min(filter(None, ranked), key=lambda lists: all(len(b.sizes) <= 2 for b in lists), default=[])
    # Counts for a split may leave buckets out, so a list that holds all the others is the list.
    everything = {size for buckets in found for size in buckets.sizes}
    for buckets in found:
        if set(buckets.sizes) == everything:
            return buckets
    if typed is not None:
        return Buckets(tuple(dict.fromkeys((width, height) for width, height in typed)), "--buckets")
    cause = "lists none in a known form" if not any(by_topic) else "has no list that holds 512x512"
    cause = f"has lists that disagree ({some(b.origin for b in found)})" if found else cause
    raise ReleaseError(f"The buckets are unknown: {path} {cause}. Name the sizes, as in --buckets 512x512,640x384.")


def _about(size: Size, area: int) -> bool:
    return 2 / 3 < size[0] * size[1] / area < 3 / 2


def _as_listed(buckets: Buckets) -> Buckets | None:
    """The card's models were trained at 512x512, and on other shapes of about that area."""
    sizes = tuple(size for size in buckets.sizes if _about(size, 512 * 512))
    return Buckets(sizes, buckets.origin) if (512, 512) in sizes else None


def _halved(buckets: Buckets) -> Buckets | None:
    """The training set names each bucket after the one of twice its size that it was scaled from."""
    sizes = tuple((width // 2, height // 2) for width, height in buckets.sizes)
    return _as_listed(Buckets(sizes, f"{buckets.origin}, halved")) if all(map(_on_grid, sizes)) else None


def _of_another_scale(buckets: Buckets) -> Buckets | None:
    """A model of another resolution altogether, such as the demo."""
    area = math.prod(squarest(buckets.sizes))
    if _about((512, 512), area) or _about((1024, 1024), area) or area <= 64 * 64 or "latent" in buckets.origin:
        return None
    return buckets if all(_about(size, area) for size in buckets.sizes) else None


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
        sizes = {key: _size(entry[key], swap or key.endswith("hw")) for key in fields if "latent" not in key}
        # An id or a prototype may give the size that the bucket was scaled from.
        stated = {size for key, size in sizes.items() if not re.search("(bucket|name|id|key)$|proto|orig|source", key)}
        return _only(stated) or _only(set(sizes.values()))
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
