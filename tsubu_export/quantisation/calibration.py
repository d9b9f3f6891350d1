"""Decides, from a model's own trajectories, which layers get eight bits and with which numbers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsubu_export.quantisation import sensitivity
from tsubu_export.quantisation.fitting import Moments, Range
from tsubu_export.quantisation.rounding import TYPES
from tsubu_export.quantisation.sensitivity import Run
from tsubu_export.quantisation.simulation import Plan, StagePlan, quantised_layers
from tsubu_export.quantisation.trajectories import Row, Trajectory, trajectories
from tsubu_export.reference.models import Models
from tsubu_runtime.bundle.manifest import Size

_SPARING = {
    "encoder": {"most_work": 1 / 16, "most_error": 0.05**2},  # a relative L2 distance of 5%
    "step": {"most_work": 1 / 12, "most_error": float("inf")},  # only pictures can tell what its error does
    "decoder": {"most_work": 0.0, "most_error": 10 ** (-45 / 10)},  # a PSNR of 45 dB
}
_CELLS = 16
"""On each side of the piece of a latent that is decoded. A backward pass keeps every activation in memory."""

type _Fitted = tuple[StagePlan, Sequence[Run]]
"""Every layer that could have eight bits, and the runs to try them on."""


@torch.no_grad()
def calibrate(
    models: Models,
    precision: str,
    stages: Collection[str],
    prompts: Sequence[str],
    sizes: Sequence[Size],
    report: Callable[[str], None] = lambda _: None,
) -> tuple[Plan, dict[str, list[str]]]:
    """The plan for those stages, and the layers of each that it spares."""
    report("Drawing the calibration's trajectories")
    step = _Step(models, TYPES[precision])
    drawn = trajectories(models, prompts, sizes, step.watch)
    ways: dict[str, Callable[[], _Fitted]] = {
        "encoder": partial(_encoder, models, drawn),
        "step": step.fit,
        "decoder": partial(_decoder, models, drawn),
    }
    plan: Plan = {}
    spared = {}
    for stage in stages:
        report(f"Calibrating the {stage}")
        fitted, runs = ways[stage]()
        harms = sensitivity.measure(runs, quantised_layers(models, stage, fitted))
        spared[stage] = sensitivity.to_spare(harms, **_SPARING[stage])
        plan[stage] = {role: arguments for role, arguments in fitted.items() if role not in spared[stage]}
    return plan, spared


def _encoder(models: Models, drawn: Sequence[Trajectory]) -> _Fitted:
    def hidden(embeddings: Tensor) -> Tensor:
        states = models.encode(embeddings)
        return states / states.detach().square().mean(-1, keepdim=True).sqrt()  # as the DiT's first norm sees them

    layers = {role: layer for role, layer in models.fp32_encoder.named_modules() if isinstance(layer, nn.Linear)}
    runs = [Run(partial(hidden, each.embeddings), layers) for each in drawn]
    return {role: {} for role in layers}, runs


class _Step:
    """The products of the blocks with the image's tokens. They are watched while the trajectories are drawn."""

    def __init__(self, models: Models, dtype: torch.dtype) -> None:
        self._layers = {
            role: layer
            for role, layer in models.dit.named_modules()
            if isinstance(layer, nn.Linear) and "_blocks." in role and not role.endswith("key_value")
        }
        self._textless = {role: layer for role, layer in self._layers.items() if "cross_attention" not in role}
        self._watchers = {role: Moments(layer, dtype) for role, layer in self._layers.items()}
        self._runs: dict[float, Run] = {}  # by their time

    def watch(self, row: Row) -> Tensor:
        self._runs[row.time] = run = Run(row.residual, self._layers if row.with_text else self._textless)
        return _watched(run, self._watchers)

    def fit(self) -> _Fitted:
        runs = [self._runs[time] for time in sorted(self._runs)]
        return {role: self._watchers.pop(role).fit() for role in self._layers}, runs[::5]


def _decoder(models: Models, drawn: Sequence[Trajectory]) -> _Fitted:
    """The convolutions of the residual blocks, whose inputs a norm has just bounded."""

    def middle(latent: Tensor) -> Tensor:
        top, left = (max(side - _CELLS, 0) // 2 for side in latent.shape[2:])
        return models.decode(latent[..., top : top + _CELLS, left : left + _CELLS])

    named = models.vae.decoder.named_modules(prefix="decoder")
    layers = {role: layer for role, layer in named if role.endswith((".conv1", ".conv2"))}
    runs = [Run(partial(middle, each.latent), layers) for each in drawn]
    watchers = {role: Range() for role in layers}
    for run in runs:
        _watched(run, watchers)
    return {role: watcher.fit() for role, watcher in watchers.items()}, runs[::3]


def _watched(run: Run, watchers: Mapping[str, Moments | Range]) -> Tensor:
    with sensitivity.watching(run.layers, lambda role, x, _: watchers[role].watch(x)):
        return run.output()
