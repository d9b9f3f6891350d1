"""The training loss of any reading of a release, on drawn pictures."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tsubu_export.model.dit import DiT
from tsubu_export.proof.pictures import Scene, draw
from tsubu_export.reference import recipe
from tsubu_export.reference.models import Models
from tsubu_export.reference.sampler import velocity
from tsubu_export.release import loading
from tsubu_export.release.options import Size
from tsubu_export.release.reading import Reading
from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.request.framing import Framing

SCENES = (
    Scene("red", "circle", "white"),
    Scene("yellow", "triangle", "blue"),
    Scene("green", "square", "black"),
    Scene("blue", "circle", "yellow"),
    Scene("white", "triangle", "red"),
    Scene("black", "square", "green"),
)
"""No colour has the same place twice, so a model needs no more than colours to tell the captions apart."""
SMALL_ROW = 1e9
"""Tokens times parameters. The demo has 4e7, and Small 2e10."""
_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class Row:
    """One evaluation of the DiT. Its noise depends only on the picture and the time."""

    picture: int
    time: float
    caption: int


TIMES = (0.3, 0.7, 0.1, 0.5, 0.9)
ROWS = tuple(Row(n % len(SCENES), TIMES[n % len(TIMES)], n % len(SCENES)) for n in range(3 * len(TIMES)))
"""Each time with three pictures, under their own captions."""


@dataclass(frozen=True)
class Pictures:
    framing: Framing
    pixels: Tensor  # [B, 3, H, W] in [-1, 1]
    latents: Tensor  # [B, 32, H/16, W/16], normalised

    @property
    def tokens(self) -> int:
        return self.latents[0, 0].numel() // 4

    @property
    def glance(self) -> int:
        """The fewest rows that say something."""
        return min(max(1, 64 // self.tokens), 4)


class Examination:
    """Computes in BF16, as training did, where the processor has it."""

    def __init__(self, models: Models) -> None:
        release = models.release
        self._models, self._bf16 = models, recipe.has_bf16()
        models.vae.to(memory_format=torch.channels_last)  # a third faster
        dtype = torch.bfloat16 if self._bf16 else torch.float32
        self._stored = loading.read_dit(release.weights, release.reading.names.values(), dtype)
        with torch.device("meta"):
            self._dit = DiT(release.spec).requires_grad_(False)
        self._like = self._dit.state_dict()
        self.shapes = {role: tensor.shape for role, tensor in self._like.items()}
        self._slots = {role: self._slot(role) for role in self._like}
        self._hidden, self._valid = recipe.encode_prompts(models, [scene.caption for scene in SCENES], bf16=False)
        self._parameters = sum(tensor.numel() for tensor in self._like.values())
        self.is_small = self._parameters * math.prod(release.default_bucket) / PATCH**2 < SMALL_ROW
        self.work = 0
        """Tokens evaluated so far, times parameters."""

    def draw(self, size: Size, count: int = len(SCENES)) -> Pictures:
        models, rng = self._models, np.random.default_rng(0)
        drawn = np.stack([draw(scene, *size, rng, spread=0.5) for scene in SCENES[:count]])
        pixels = torch.from_numpy(2 * drawn - 1).float().permute(0, 3, 1, 2)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            raw = torch.cat([models.vae.encode(one).latent_dist.mean.float() for one in pixels.split(1)])
        latents = (raw - models.latents_mean.view(-1, 1, 1)) / models.latents_std.view(-1, 1, 1)
        return Pictures(Framing(*size, *size), pixels, latents)

    def round_trip(self, pictures: Pictures) -> float:
        """The PSNR of the first picture after decoding."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            decoded = self._models.decode(pictures.latents[:1])
        error = decoded.clamp(0, 1).permute(0, 3, 1, 2) - (pictures.pixels[:1] + 1) / 2
        return float(-10 * error.square().mean().log10().nan_to_num(0))

    def losses(self, reading: Reading | None, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        return self.errors(reading, pictures, rows).square().mean(1)

    def errors(self, reading: Reading | None, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        """[rows, values]: the velocity less the true one. With no reading, for a residual of zero."""
        if reading:
            for role, tensor in reading.parameters(self._stored, self._like).items():
                parameters, name = self._slots[role]
                parameters[name] = tensor
        count = max(1, _TOKENS_AT_ONCE // pictures.tokens)
        batches = [rows[start : start + count] for start in range(0, len(rows), count)]
        return torch.cat([self._errors(reading, pictures, batch) for batch in batches]).nan_to_num(1e4).clamp(-1e4, 1e4)

    def _errors(self, reading: Reading | None, pictures: Pictures, rows: Sequence[Row]) -> Tensor:
        data, time = pictures.latents[[row.picture for row in rows]], torch.tensor([row.time for row in rows])
        generators = [torch.Generator().manual_seed(1000 * row.picture + round(100 * row.time)) for row in rows]
        noise = torch.stack([torch.randn(data.shape[1:], generator=generator) for generator in generators])
        state = noise.lerp(data, time.view(-1, 1, 1, 1))
        residual = torch.zeros_like(state)
        if reading:
            self.work += len(rows) * pictures.tokens * self._parameters
            captions = [row.caption for row in rows]
            scalars = torch.from_numpy(replace(pictures.framing, rounding=reading.size_rounding).scalars())
            with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
                text = self._hidden[captions], self._valid[captions]
                residual = self._dit(state, time, *text, scalars.expand(len(rows), -1)).float()
        found = velocity(state, time.view(-1, 1, 1, 1), residual, self._models.boundary_mean.view(-1, 1, 1))
        return (found - (data - noise)).flatten(1)

    def branches(self) -> list[str]:
        """The parts whose output is added to something."""
        ends = ("attention", "feed_forward", "global_mlp", "time_conditioner", "micro_conditioner")
        return [name for name, _ in self._dit.named_modules() if name.endswith(ends)]

    @contextmanager
    def without(self, branches: Sequence[str]) -> Iterator[None]:
        hooks = [self._dit.get_submodule(name).register_forward_hook(lambda *call: call[2] * 0) for name in branches]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _slot(self, role: str) -> tuple[dict, str]:
        """Where a parameter is kept. `load_state_dict` would take longer than a small model's evaluation."""
        module, _, name = role.rpartition(".")
        return self._dit.get_submodule(module)._parameters, name
