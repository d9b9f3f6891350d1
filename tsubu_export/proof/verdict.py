"""Proves a reading of a release, or refuses it and names the part that fails.

The real models have never met these limits, so each lies far from what a trained model gives.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.proof import disturbances
from tsubu_export.proof.examination import Examination
from tsubu_export.proof.fit import FOR_DECODERS, FOR_SMALL_MODELS, for_large_models, worst_fit
from tsubu_export.proof.parts import branches
from tsubu_export.proof.rows import MORE_SCENES, SCENES, Row
from tsubu_export.proof.search import PLAIN, WIDE_MARGIN, Departures, Search, score
from tsubu_export.proof.sizes import read_sizes
from tsubu_export.proof.surgery import left_out
from tsubu_export.proof.ties import settle
from tsubu_export.reference.models import Models
from tsubu_export.release import Release
from tsubu_export.release.buckets import squarest
from tsubu_export.release.options import Size
from tsubu_export.release.reading import Reading

LEAST_PSNR = 20.0
LEAST_PAIRS = 10
PAIRS = len(SCENES) * (len(SCENES) - 1) // 2
MOST_LOSS_IN_ANOTHER_SHAPE = 0.9
_CAPTION_TIME = 0.04
_ROUND_TRIP_SIDE = 256

logger = logging.getLogger("tsubu")


@dataclass(frozen=True)
class Proof:
    reading: Reading
    evidence: dict[str, Any]

    def report(self) -> None:
        for departure in self.evidence.get("departures", ()):
            logger.warning("the weights show that the plain reading is wrong, so tsubu takes this one: %s", departure)
        if self.evidence["status"] == "unproven":
            logger.warning("the proof failed, so the pictures may be wrong: %s", self.evidence["reason"])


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
            typed, lenient = release.options.buckets or (), release.options.allow_unproven
            if set(typed) <= set(release.buckets) or (512, 512) in release.buckets:
                return _Trial(release, examination, release.buckets, lenient).run()
            try:
                return _Trial(release, examination, release.buckets, lenient=False).run()
            except ReleaseError:
                return _Trial(release, examination, typed, lenient).run()  # the list may be what was misread
    finally:
        torch.set_num_threads(threads)


def proven(release: Release, report: Callable[[str], None] = lambda _: None) -> Release:
    """Under the reading that the proof finds."""
    proof = prove(release, report)
    proof.report()
    return release.read_as(proof.reading)


class _Trial:
    def __init__(self, release: Release, examination: Examination, buckets: tuple[Size, ...], lenient: bool) -> None:
        self._release, self._examination, self._buckets, self._lenient = release, examination, buckets, lenient
        self._pictures = examination.draw(squarest(buckets), SCENES + (MORE_SCENES if examination.is_small else ()))
        self._faults: list[str] = []
        self._departures: list[str] = []

    def run(self) -> Proof:
        psnr = self._check_vae()
        search = Search(self._release, self._examination, self._pictures)
        best = search.best()
        if works := search.works(best):
            best = settle(search, self._examination, self._pictures, best) if self._examination.is_small else best
        self._departures += search.describe(best)
        if not works:
            self._blame(search, search.losses(best))
        reading = search.reading(best)
        pairs = self._check_captions(reading)
        fit = self._check_fit(search, best)
        reading = self._read_sizes(reading)
        status = {"status": "unproven", "reason": self._faults[0]} if self._faults else {"status": "proven"}
        evidence = {
            "vae_psnr": round(psnr, 1),
            "loss": _figure(search.losses(best)),
            "loss_of_plain_reading": _figure(search.losses(PLAIN)),
            "loss_with_no_network": _figure(search.unaided),
            "worst_fit": fit and round(fit, 2),
            "caption_helps": f"{pairs} of {PAIRS} pairs",
            "readings_tried": search.tried,
            "departures": self._departures,
        }
        return Proof(reading, status | evidence)

    def _check_vae(self) -> float:
        """The PSNR of one picture. A quarter of a real model's area says as much, and is quicker."""
        examination, framing = self._examination, self._pictures.framing
        size = min(framing.width, _ROUND_TRIP_SIDE), min(framing.height, _ROUND_TRIP_SIDE)
        picture = examination.draw(size, SCENES[:1])
        psnr = float(-10 * examination.decoding_errors(picture, picture.rows(1)).square().mean().log10())
        remedy = f"Name the release's own with --vae, in place of {self._release.vae_folder}."
        if psnr < LEAST_PSNR:
            figures = f"{psnr:.1f} dB; a trained one passes {LEAST_PSNR:.0f}"
            self._fail(f"The VAE doesn't give back the pictures that it encodes ({figures}).", remedy)
        fit = worst_fit(disturbances.of_the_decoder(examination, self._pictures), FOR_DECODERS)
        if fit and not fit.is_sound:
            self._fail(f"The parts of the VAE's decoder don't fit together. {fit}.", remedy)
        return psnr

    def _check_fit(self, search: Search, best: Departures) -> float | None:
        """The worst ratio."""
        examination, pictures, reading = self._examination, self._pictures, search.reading(best)
        examination.load(reading)
        suspects = [
            *disturbances.of_the_dit(examination, pictures),
            *disturbances.of_the_text(examination, pictures),
            *disturbances.of_the_departures(examination, pictures, reading, search.undone(best)),
        ]
        fit = worst_fit(suspects, FOR_SMALL_MODELS if examination.is_small else for_large_models(pictures.glance))
        if fit and not fit.is_sound:
            if fit.disturbance.culprit == "text encoder":
                self._text_fails(f"The text encoder doesn't fit the DiT. {fit}.")
            else:
                self._dit_fails(
                    f"The DiT's parts don't fit together. {fit}.",
                    "That part or another is damaged or stored in an unknown way, or the text encoder or the VAE is "
                    "not this model's.",
                )
        return fit.effect.ratio if fit else None

    def _blame(self, search: Search, best: Tensor) -> None:
        release, examination, plain = self._release, self._examination, search.losses(PLAIN)
        figures = (
            f"the loss is {_figure(plain)} as the names have it, {_figure(best)} under the best of {search.tried} "
            f"readings, and {_figure(search.unaided)} with no network"
        )
        with left_out(examination.dit, branches(examination.dit, ("cross_attention", "global_mlp"))):
            silent = examination.losses(release.reading, self._pictures, search.rows)
        early = torch.tensor([row.time <= 0.5 for row in search.rows])  # the later times need the text's usual level
        if score(silent[early]) < min(score(search.unaided[early]), score(plain[early])) - WIDE_MARGIN:
            self._text_fails(f"The text doesn't guide the DiT: {figures}, yet it denoises with the text left out.")
        else:
            self._dit_fails(
                f"No reading of the DiT holds up: {figures}.",
                f"Its tensors are stored in an unknown way, or {release.vae_folder} is not the VAE that it was "
                "trained with, or the text encoder or the tokenizer is not its own.",
            )

    def _check_captions(self, reading: Reading) -> int:
        """For how many pairs of pictures the loss rises when they trade captions, while noise still hides them."""
        count = len(SCENES)
        rows = [Row(picture, _CAPTION_TIME, scene.caption) for picture in range(count) for scene in SCENES]
        losses = self._examination.losses(reading, self._pictures, rows).log().view(count, count)
        rise = losses - losses.diag()[:, None]
        pairs = int((rise + rise.T > 0).triu(1).sum())
        if pairs < LEAST_PAIRS:
            figures = f"the right captions help in {pairs} of {PAIRS} pairs of pictures, not {LEAST_PAIRS}"
            self._text_fails(f"The text doesn't guide the DiT: {figures}.")
        return pairs

    def _read_sizes(self, reading: Reading) -> Reading:
        found = read_sizes(self._examination, self._buckets, reading)
        if found is None:
            return reading
        self._departures += found.departures
        if found.losses.mean() > MOST_LOSS_IN_ANOTHER_SHAPE * found.unaided.mean():
            self._dit_fails(
                f"The DiT denoises in its default bucket but not at {found.size[0]}x{found.size[1]}: the loss is "
                f"{_figure(found.losses)}, and {_figure(found.unaided)} with no network.",
                "Its size conditioning or the list of buckets is misread.",
            )
        return found.reading

    def _text_fails(self, finding: str) -> None:
        self._dit_fails(
            finding,
            f"The text encoder or tokenizer in {self._release.encoder_folder} is damaged or not this model's, or the "
            "DiT's text layers are misread.",
        )

    def _dit_fails(self, finding: str, cause: str) -> None:
        binding = self._release.binding
        remedy = "Check the --key-map." if binding.key_map else "Check that the release's files belong together."
        self._fail(finding, f"{cause} {binding.ask() if binding.open_roles else remedy}")

    def _fail(self, finding: str, advice: str) -> None:
        """The finding may go into a bundle, which gets shared, so only the advice names folders."""
        if not self._lenient:
            reading = f"the best reading ({'; '.join(self._departures)})" if self._departures else "it"
            raise ReleaseError(
                f"{finding} {advice} To build {reading} anyway and judge the pictures yourself, pass "
                "--allow-unproven. For the plain reading with no proof, as random weights need, pass --allow-untrained."
            )
        self._faults.append(finding)


def _figure(losses: Tensor) -> float:
    return float(f"{losses.mean():.3g}")
