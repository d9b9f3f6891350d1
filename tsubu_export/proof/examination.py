"""The training loss of any reading of a release, on drawn pictures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tsubu_export.model.dit import DiT
from tsubu_export.proof.pictures import DEMO_SPREAD, Scene, draw
from tsubu_export.proof.rows import Pictures, Row
from tsubu_export.proof.surgery import slot
from tsubu_export.reference import recipe
from tsubu_export.reference.models import Models
from tsubu_export.reference.sampler import velocity
from tsubu_export.release import loading
from tsubu_export.release.options import Size
from tsubu_export.release.reading import Reading
from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.request.framing import Framing

SMALL_ROW = 1e9
"""Tokens times parameters. The demo has 7e7, and Small 2e10."""
_TOKENS_AT_ONCE = 1024


class Examination:
    """Computes in BF16, as training did, where the processor has it."""

    def __init__(self, models: Models) -> None:
        release = models.release
        self._models, self._bf16 = models, recipe.has_bf16()
        self.vae = models.vae.to(memory_format=torch.channels_last)  # a third faster
        dtype = torch.bfloat16 if self._bf16 else torch.float32
        self._stored = loading.read_dit(release.weights, release.reading.names.values(), dtype)
        with torch.device("meta"):
            self.dit = DiT(release.spec).requires_grad_(False)
        self._like = self.dit.state_dict()
        self._slots = {role: slot(self.dit, role) for role in self._like}
        self._size_rounding = release.reading.size_rounding
        self.parameters = sum(tensor.numel() for tensor in self._like.values())
        self.is_small = self.parameters * math.prod(release.default_bucket) / PATCH**2 < SMALL_ROW
        self._bf16_text = self._bf16 and not self.is_small  # rounding would blur a small model's finer tests
        self.encoder = models.encoder if self._bf16_text else models.fp32_encoder
        self._encoded: dict[str, Tensor] = {}

    def draw(self, size: Size, scenes: tuple[Scene, ...]) -> Pictures:
        rng = np.random.default_rng(0)
        # Where the demo expects them. To a real model, a drawn shape is as unfamiliar in any place.
        pixels = torch.from_numpy(np.stack([draw(scene, *size, rng, DEMO_SPREAD) for scene in scenes])).float()
        with self._autocast():
            latents = torch.cat([self._models.encode_pixels(one) for one in pixels.split(1)])
        return Pictures(scenes, Framing(*size, *size), pixels, latents)

    def decoding_errors(self, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        """[rows, values]: each row's picture after the VAE less the one that was drawn, on a scale of 0 to 1."""
        chosen = [row.picture for row in rows]
        with self._autocast():
            decoded = self._models.decode(pictures.latents[chosen]).nan_to_num(0).clamp(0, 1)
        return (decoded - pictures.pixels[chosen]).flatten(1)

    def load(self, reading: Reading) -> None:
        """Fills `dit`."""
        self._size_rounding = reading.size_rounding
        for role, tensor in reading.parameters(self._stored, self._like).items():
            parameters, name = self._slots[role]
            parameters[name] = tensor

    def losses(self, reading: Reading, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        self.load(reading)
        return self.errors(pictures, rows).square().mean(1)

    def losses_with_no_network(self, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        state, time, target = _noised(pictures, rows)
        return (self._velocity(state, time, torch.zeros_like(state)) - target).flatten(1).square().mean(1)

    def errors(self, pictures: Pictures, rows: Sequence[Row], encode_afresh: bool = False) -> Tensor:
        """[rows, values]: the loaded DiT's velocity less the true one."""
        encoded = {} if encode_afresh else self._encoded
        if new := sorted({row.caption for row in rows} - encoded.keys()):
            hidden, valid = recipe.encode_prompts(self._models, new, self._bf16_text)
            encoded |= {caption: hidden[at, valid[at]].float() for at, caption in enumerate(new)}
        count = max(1, _TOKENS_AT_ONCE // pictures.tokens)
        batches = batched(rows, count)
        errors = [self._errors(pictures, batch, [encoded[row.caption] for row in batch]) for batch in batches]
        return torch.cat(errors).nan_to_num(1e4).clamp(-1e4, 1e4)

    def _errors(self, pictures: Pictures, rows: Sequence[Row], texts: list[Tensor]) -> Tensor:
        state, time, target = _noised(pictures, rows)
        hidden = pad_sequence(texts, batch_first=True)
        valid = torch.arange(hidden.shape[1]) < torch.tensor([[len(text)] for text in texts])
        scalars = torch.from_numpy(replace(pictures.framing, rounding=self._size_rounding).scalars())
        with self._autocast():
            residual = self.dit(state, time, hidden, valid, scalars.expand(len(rows), -1)).float()
        return (self._velocity(state, time, residual) - target).flatten(1)

    def _velocity(self, state: Tensor, time: Tensor, residual: Tensor) -> Tensor:
        return velocity(state, time.view(-1, 1, 1, 1), residual, self._models.boundary_mean.view(-1, 1, 1))

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._bf16)


def _noised(pictures: Pictures, rows: Sequence[Row]) -> tuple[Tensor, Tensor, Tensor]:
    """The state, the time and the true velocity."""
    data, time = pictures.latents[[row.picture for row in rows]], torch.tensor([row.time for row in rows])
    generators = [torch.Generator().manual_seed(row.seed) for row in rows]
    noise = torch.stack([torch.randn(data.shape[1:], generator=generator) for generator in generators])
    return noise.lerp(data, time.view(-1, 1, 1, 1)), time, data - noise
