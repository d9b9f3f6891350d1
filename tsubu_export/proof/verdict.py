"""Proves a reading of a release, or refuses it and names the part that fails.

The real models have never met these limits, so each lies far from what a trained model gives.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.proof.examination import ROWS, SCENES, TIMES, Examination, Row
from tsubu_export.proof.fit import worst_fit
from tsubu_export.proof.search import MARGIN, PLAIN, WIDE_MARGIN, Search, score
from tsubu_export.reference.models import Models
from tsubu_export.release import Release
from tsubu_export.release.buckets import squarest
from tsubu_export.release.options import Size
from tsubu_export.release.reading import Layout, Reading
from tsubu_runtime.bundle.manifest import SizeRounding
from tsubu_runtime.request.framing import Framing

LEAST_PSNR = 20.0
LEAST_PAIRS = 10
PAIRS = len(SCENES) * (len(SCENES) - 1) // 2
MOST_LOSS_IN_ANOTHER_SHAPE = 0.9
_SIDES_EXCHANGED = Layout(
    ("micro_conditioner.mlp.0.weight",),
    axis=1,
    index=tuple(64 * scalar + feature for scalar in (1, 0, 3, 2, 5, 4, 6) for feature in range(64)),
)
_UNTRAINED = "If the weights are random on purpose, pass --allow-untrained."

logger = logging.getLogger("tsubu")


@dataclass(frozen=True)
class Proof:
    reading: Reading
    evidence: dict[str, Any]

    def report(self) -> None:
        for departure in self.evidence.get("departures", ()):
            logger.warning("the weights show that the plain reading is wrong, so tsubu takes this one: %s", departure)


def prove(release: Release, report: Callable[[str], None] = lambda _: None) -> Proof:
    binding = release.binding
    if release.untrained or release.options.allow_untrained:
        if binding.open_roles:
            raise ReleaseError(f"The names leave roles open, and only trained weights can settle them. {binding.ask()}")
        reason = "the release says that it is untrained" if release.untrained else "--allow-untrained"
        return Proof(release.reading, {"status": "skipped", "reason": reason})
    report("Proving how the weights are read")
    threads = torch.get_num_threads()
    try:
        with torch.inference_mode():
            examination = Examination(Models(release))
            torch.set_num_threads(1 if examination.is_small else threads)  # its products are too short to share
            typed = release.options.buckets or ()
            try:
                return _Trial(release, examination, release.buckets).run()
            except ReleaseError:
                if set(typed) <= set(release.buckets) or (512, 512) in release.buckets:
                    raise
                return _Trial(release, examination, typed).run()  # the list may be what was misread
    finally:
        torch.set_num_threads(threads)


class _Trial:
    def __init__(self, release: Release, examination: Examination, buckets: tuple[Size, ...]) -> None:
        self._release, self._examination, self._buckets = release, examination, buckets
        self._pictures = self._examination.draw(squarest(buckets))

    def run(self) -> Proof:
        release = self._release
        psnr = self._examination.round_trip(self._pictures)
        if psnr < LEAST_PSNR:
            raise ReleaseError(
                f"The VAE in {release.vae_folder} doesn't give back the pictures that it encodes ({psnr:.1f} dB; a "
                f"trained one passes {LEAST_PSNR:.0f}). Name the release's own with --vae. {_UNTRAINED}"
            )
        search = Search(release, self._examination, self._pictures)
        best = search.best()
        reading, losses = search.reading(best), search.losses(best)
        if not search.works(best):
            raise self._blame(search, losses)
        fit = worst_fit(self._examination, self._pictures, reading)
        if fit and not fit.is_sound:
            raise self._dit_fails(
                f"The DiT's parts don't fit together. {fit}. That part or another is damaged or stored in an unknown "
                "way, or the text encoder or the VAE is not this model's."
            )
        pairs = self._pairs_helped(reading)
        if pairs < LEAST_PAIRS:
            raise self._text_fails(
                f"the right captions help in {pairs} of {PAIRS} pairs of pictures, not {LEAST_PAIRS}"
            )
        reading, size_departure = self._read_sizes(reading)
        departures = search.describe(best) + size_departure
        evidence = {
            "status": "proven",
            "vae_psnr": round(psnr, 1),
            "loss": _figure(losses),
            "loss_of_plain_reading": _figure(search.losses(PLAIN)),
            "loss_with_no_network": _figure(search.unaided),
            "worst_fit": fit and round(fit.ratio, 2),
            "caption_helps": f"{pairs} of {PAIRS} pairs",
            "readings_tried": search.tried,
            "departures": departures,
        }
        return Proof(reading, evidence)

    def _blame(self, search: Search, best: Tensor) -> ReleaseError:
        release, examination, plain = self._release, self._examination, search.losses(PLAIN)
        figures = (
            f"the loss is {_figure(plain)} as the names have it, {_figure(best)} under the best of {search.tried} "
            f"readings, and {_figure(search.unaided)} with no network"
        )
        with examination.without([name for name in examination.branches() if "cross" in name or "global" in name]):
            silent = examination.losses(release.reading, self._pictures, ROWS)
        early = torch.tensor([row.time <= 0.5 for row in ROWS])  # the later times need the text's usual level
        if score(silent[early]) < min(score(search.unaided[early]), score(plain[early])) - WIDE_MARGIN:
            return self._text_fails(f"{figures}, yet it denoises with the text left out")
        return self._dit_fails(
            f"No reading of the DiT holds up: {figures}. Its tensors are stored in an unknown way, or "
            f"{release.vae_folder} is not the VAE that it was trained with, or the tokenizer is not its own."
        )

    def _pairs_helped(self, reading: Reading) -> int:
        """For how many pairs of pictures the loss rises when they trade captions, while noise still hides them."""
        count = len(SCENES)
        rows = [Row(picture, min(TIMES), caption) for picture in range(count) for caption in range(count)]
        losses = self._examination.losses(reading, self._pictures, rows).log().view(count, count)
        rise = losses - losses.diag()[:, None]
        return int((rise + rise.T > 0).triu(1).sum())

    def _read_sizes(self, reading: Reading) -> tuple[Reading, list[str]]:
        """A square picture says nothing about its size scalars, so this draws an oblong one."""

        def distinct(size: Size) -> list[SizeRounding]:
            scalars = {r: Framing(*size, *size, rounding=r).scalars().tobytes() for r in get_args(SizeRounding)[::-1]}
            return list(dict(zip(scalars.values(), scalars, strict=True)).values())

        oblong = [size for size in self._buckets if size[0] != size[1]]
        if not oblong:
            return reading, []
        size = max(oblong, key=lambda size: (len(distinct(size)), min(size) / max(size)))
        pictures = self._examination.draw(size, count=2)
        rows = [Row(index % 2, time, index % 2) for index, time in enumerate(TIMES)]
        exchanged = replace(reading, layouts=(*reading.layouts, _SIDES_EXCHANGED))
        rivals = [(reading, 0.0, []), (exchanged, 2 * MARGIN, ["the size features have heights before widths"])]
        rivals += [
            (replace(reading, size_rounding=rounding), 2 * MARGIN, [f"the size scalars are rounded as {rounding}"])
            for rounding in distinct(size)
            if rounding != reading.size_rounding
        ]
        losses = [self._examination.losses(rival, pictures, rows) for rival, _, _ in rivals]
        best = min(range(len(rivals)), key=lambda at: score(losses[at]) + rivals[at][1])
        unaided = self._examination.losses(None, pictures, rows)
        if losses[best].mean() > MOST_LOSS_IN_ANOTHER_SHAPE * unaided.mean():
            raise self._dit_fails(
                f"The DiT denoises in its default bucket but not at {size[0]}x{size[1]}: the loss is "
                f"{_figure(losses[best])}, and {_figure(unaided)} with no network. Its size conditioning or the list "
                "of buckets is misread."
            )
        return rivals[best][0], rivals[best][2]

    def _text_fails(self, figures: str) -> ReleaseError:
        return self._dit_fails(
            f"The text doesn't guide the DiT: {figures}. The text encoder or tokenizer in "
            f"{self._release.encoder_folder} is damaged or not this model's, or the DiT's text layers are misread."
        )

    def _dit_fails(self, cause: str) -> ReleaseError:
        binding = self._release.binding
        remedy = "Check the --key-map." if binding.key_map else "Check that the release's files belong together."
        remedy = binding.ask() if binding.open_roles else remedy
        return ReleaseError(f"{cause} {remedy} {_UNTRAINED}")


def _figure(losses: Tensor) -> float:
    return float(f"{losses.mean():.3g}")
