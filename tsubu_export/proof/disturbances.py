"""The changes with which the fit of the DiT, the text encoder and the VAE is tested, each with its limit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import Tensor, nn

from tsubu_export.proof import parts, surgery
from tsubu_export.proof.effect import Comparison, Measure, remembered
from tsubu_export.proof.examination import Examination
from tsubu_export.proof.pictures import COLOURS, SHAPES
from tsubu_export.proof.rows import Pictures, Row
from tsubu_export.release.reading import Reading

Culprit = Literal["DiT", "text encoder", "VAE"]
DIT_BRANCHES = ("attention", "feed_forward", "global_mlp", "time_conditioner", "micro_conditioner")
_ENCODER_BRANCHES = ("o_proj", "out_proj", "down_proj")
_DECODER_BRANCHES = ("conv2", "to_out.0")
_EARLY_TIMES = (0.1, 0.2, 0.05, 0.3, 0.15)
"""The caption matters while noise hides the picture."""
_MOST_ROWS = 180


@dataclass(frozen=True)
class Limit:
    move: float
    """A change that moves the prediction by a lesser share of the loss isn't judged."""
    ratio: float


_SMALL_MODEL = Limit(0.03, 0.6)
_SMALL_EXCHANGE = Limit(0.02, -0.25)
_SMALL_TEXT = Limit(0.1, 0.5)
_DECODER = Limit(0.15, 0.25)
# No trained model of the real ones' size has been measured, so theirs are wider.
_LARGE_MODEL = Limit(0.6, 0.25)
_LARGE_BLOCK = Limit(0.05, -0.25)
_LARGE_EXCHANGE = Limit(0.15, -0.25)
_LARGE_DEPARTURE = Limit(0.15, 0.6)


@dataclass(frozen=True, eq=False)
class Disturbance:
    culprit: Culprit
    action: str
    limit: Limit
    comparison: Comparison


@dataclass(frozen=True)
class _Subject:
    """A model, and how to measure it when it is sound and when it is changed."""

    culprit: Culprit
    model: nn.Module
    rows: Sequence[Row]
    before: Measure
    after: Measure

    def leaving_out(self, groups: dict[str, list[str]], limit: Limit) -> Iterator[Disturbance]:
        for name, modules in groups.items():
            yield self._under(f"Leaving out {name}", limit, partial(surgery.left_out, self.model, modules))

    def exchanging(self, groups: dict[str, parts.Pairs], limit: Limit) -> Iterator[Disturbance]:
        for name, pairs in groups.items():
            yield self._under(f"Exchanging {name}", limit, partial(surgery.exchanged, self.model, pairs))

    def shuffling(self, groups: dict[str, list[str]], limit: Limit) -> Iterator[Disturbance]:
        for name, matrices in groups.items():
            yield self._under(f"Shuffling {name}", limit, partial(surgery.shuffled, self.model, matrices, seed=0))

    def _under(self, action: str, limit: Limit, change: Callable[[], AbstractContextManager[None]]) -> Disturbance:
        def after(rows: Sequence[Row]) -> Tensor:
            with change():
                return self.after(rows)

        return Disturbance(self.culprit, action, limit, Comparison(self.rows, self.before, after))


def of_the_dit(examination: Examination, pictures: Pictures) -> Iterator[Disturbance]:
    """Each kind of part in all blocks at once, then each block's own."""
    measure = partial(examination.errors, pictures)
    dit = _Subject("DiT", examination.dit, pictures.rows(_MOST_ROWS), remembered(measure), measure)
    branches, matrices = parts.branches(dit.model, DIT_BRANCHES), parts.matrices(dit.model)
    if examination.is_small:
        yield from dit.leaving_out(parts.by_kind(branches) | _alone(branches), _SMALL_MODEL)
        yield from dit.shuffling(parts.by_kind(matrices) | _alone(matrices), _SMALL_MODEL)
    else:
        yield from dit.leaving_out(parts.by_kind(branches), _LARGE_MODEL)
        yield from dit.shuffling(parts.by_kind(matrices), _LARGE_MODEL)
        yield from dit.leaving_out(_alone([name for name in branches if "_blocks." in name]), _LARGE_BLOCK)


def of_the_departures(
    examination: Examination, pictures: Pictures, reading: Reading, undone: Mapping[str, Reading]
) -> Iterator[Disturbance]:
    """Going back on a true departure costs as much as it moves. One that only hides some other fault costs less."""

    def errors(other: Reading, rows: Sequence[Row]) -> Tensor:
        examination.load(other)
        found = examination.errors(pictures, rows)
        examination.load(reading)
        return found

    rows, before = pictures.rows(_MOST_ROWS), remembered(partial(examination.errors, pictures))
    limit = _SMALL_MODEL if examination.is_small else _LARGE_DEPARTURE
    for departure, other in undone.items():
        comparison = Comparison(rows, before, partial(errors, other))
        yield Disturbance("DiT", f"Going back on '{departure}'", limit, comparison)


def of_the_text(examination: Examination, pictures: Pictures) -> Iterator[Disturbance]:
    """The encoder's parts and the captions' words, judged by the DiT's loss."""
    measure = partial(examination.errors, pictures)
    rows, afresh = pictures.rows(_MOST_ROWS, _EARLY_TIMES), partial(measure, encode_afresh=True)
    encoder = _Subject("text encoder", examination.encoder, rows, remembered(measure), afresh)
    if examination.is_small:
        exchanges = parts.exchanges_by_kind(encoder.model) | parts.single_exchanges(encoder.model)
        yield from encoder.exchanging(exchanges, _SMALL_EXCHANGE)
        yield from encoder.leaving_out(_alone(parts.branches(encoder.model, _ENCODER_BRANCHES)), _SMALL_TEXT)
        yield from encoder.shuffling(_alone(parts.matrices(encoder.model)), _SMALL_TEXT)
        yield from (*_rewording(encoder, [*COLOURS], _SMALL_TEXT), *_rewording(encoder, SHAPES, _SMALL_TEXT))
    else:
        yield from encoder.exchanging(parts.exchanges_by_kind(encoder.model), _LARGE_EXCHANGE)
        yield from _rewording(encoder, [*COLOURS], _LARGE_MODEL)


def of_the_decoder(examination: Examination, pictures: Pictures) -> Iterator[Disturbance]:
    """Judged by how well the pictures come back. A real VAE takes seconds for each, so it has none."""
    if examination.is_small:
        measure = partial(examination.decoding_errors, pictures)
        decoder = _Subject("VAE", examination.vae.decoder, pictures.rows(12), remembered(measure), measure)
        yield from decoder.leaving_out(_alone(parts.branches(decoder.model, _DECODER_BRANCHES)), _DECODER)
        exchanges = parts.exchanges_by_kind(decoder.model) | parts.single_exchanges(decoder.model)
        yield from decoder.exchanging(exchanges, _DECODER)


def _rewording(encoder: _Subject, words: Sequence[str], limit: Limit) -> Iterator[Disturbance]:
    """If a word's token stands for something else, a false word does no worse than it."""

    def reworded(word: str, other: str, rows: Sequence[Row]) -> Tensor:
        return encoder.after([replace(row, caption=row.caption.replace(word, other)) for row in rows])

    for word, other in zip(words, [*words[1:], words[0]], strict=True):
        rows = [row for row in encoder.rows if word in row.caption]
        comparison = Comparison(rows, encoder.before, partial(reworded, word, other))
        yield Disturbance(encoder.culprit, f"Writing '{other}' for '{word}'", limit, comparison)


def _alone(names: Sequence[str]) -> dict[str, list[str]]:
    return {name: [name] for name in names}
