"""Settles how the size scalars are read. A square picture says nothing about them, so this draws oblong ones."""

from dataclasses import dataclass, replace
from typing import get_args

from torch import Tensor

from tsubu_export.proof.examination import Examination
from tsubu_export.proof.rows import SCENES, TIMES
from tsubu_export.proof.search import MARGIN, score
from tsubu_export.release.options import Size
from tsubu_export.release.reading import Layout, Reading
from tsubu_runtime.bundle.manifest import SizeRounding
from tsubu_runtime.request.framing import Framing

_SIDES_EXCHANGED = Layout(
    ("micro_conditioner.mlp.0.weight",),
    axis=1,
    index=tuple(64 * scalar + feature for scalar in (1, 0, 3, 2, 5, 4, 6) for feature in range(64)),
)


@dataclass(frozen=True)
class SizeReading:
    reading: Reading
    departures: list[str]
    size: Size
    losses: Tensor
    unaided: Tensor
    """The losses with no network."""


def read_sizes(examination: Examination, buckets: tuple[Size, ...], reading: Reading) -> SizeReading | None:
    """None if every bucket is square."""
    oblong = [size for size in buckets if size[0] != size[1]]
    if not oblong:
        return None
    size = max(oblong, key=lambda size: (len(_distinct_roundings(size)), min(size) / max(size)))
    pictures = examination.draw(size, SCENES[:2])
    rows = pictures.rows(len(TIMES))
    exchanged = replace(reading, layouts=(*reading.layouts, _SIDES_EXCHANGED))
    rivals = [(reading, 0.0, []), (exchanged, 2 * MARGIN, ["the size features have heights before widths"])]
    rivals += [
        (replace(reading, size_rounding=rounding), 2 * MARGIN, [f"the size scalars are rounded as {rounding}"])
        for rounding in _distinct_roundings(size)
        if rounding != reading.size_rounding
    ]
    losses = [examination.losses(rival, pictures, rows) for rival, _, _ in rivals]
    best = min(range(len(rivals)), key=lambda at: score(losses[at]) + rivals[at][1])
    found, _, departures = rivals[best]
    return SizeReading(found, departures, size, losses[best], examination.losses_with_no_network(pictures, rows))


def _distinct_roundings(size: Size) -> list[SizeRounding]:
    scalars = {r: Framing(*size, *size, rounding=r).scalars().tobytes() for r in get_args(SizeRounding)[::-1]}
    return list(dict(zip(scalars.values(), scalars, strict=True)).values())
