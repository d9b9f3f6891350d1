"""The PyTorch peers: the card's recipe as printed, and the same model as an expert would run it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

from tsubu_export.model import layers
from tsubu_export.reference import recipe, sampler
from tsubu_export.reference.models import Models
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling.rows import TOKEN_MULTIPLE

type Texts = list[tuple[Tensor, Tensor]]


class Card:
    """A BF16 encoder, two FP32 DiT calls under BF16 autocast for each evaluation, and an FP32 VAE."""

    bf16 = True

    def __init__(self, models: Models, device: str) -> None:
        self.models, self.device = models, torch.device(device)
        for model in (models.encoder, models.dit, models.vae):
            model.to(self.device)

    def __call__(self, jobs: Sequence[Job]) -> tuple[np.ndarray, dict[str, float]]:
        seconds: dict[str, float] = {}
        with torch.inference_mode():
            with self._clock(seconds, "encoder"):
                texts = self.encode(jobs)
            with self._clock(seconds, "step"):
                latent = self.denoise(jobs, texts)
            with self._clock(seconds, "decoder"):
                pixels = self.decode(latent).clamp(0, 1).cpu().numpy()
        return pixels, seconds

    def encode(self, jobs: Sequence[Job]) -> Texts:
        return recipe.encode_jobs(self.models, jobs, self.bf16)

    def denoise(self, jobs: Sequence[Job], texts: Texts) -> Tensor:
        return recipe.denoise(self.models, jobs, texts, self.bf16)

    def decode(self, latent: Tensor) -> Tensor:
        return self.models.decode(latent)

    @contextmanager
    def _clock(self, seconds: dict[str, float], stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds[stage] = time.perf_counter() - start


class Exact(Card):
    """Everything in FP32: what the others' distances are measured from."""

    bf16 = False

    def __init__(self, models: Models, device: str) -> None:
        super().__init__(models, device)
        torch.backends.cudnn.allow_tf32 = False


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None = None) -> Tensor:
    """Without AMX, PyTorch's fused attention has no BF16 arithmetic, and takes over twice as long as this."""
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]).float() * q.shape[-1] ** -0.5
    weights = (scores if valid is None else scores + (valid[:, None, None, :].float() - 1) * 1e9).softmax(-1)
    mixed = torch.bmm(weights.to(v.dtype).flatten(0, 1), v.flatten(0, 1))
    return mixed.unflatten(0, q.shape[:2]).transpose(1, 2).flatten(2)


class Expert(Card):
    """BF16 weights, both CFG rows in one batch, the text adapter outside the loop, a channels-last VAE,
    and both networks compiled for static shapes with frozen, prepacked weights.
    """

    def __init__(self, models: Models, device: str) -> None:
        super().__init__(models, device)
        on_gpu = self.device.type == "cuda"
        torch._inductor.config.freezing = True  # as a compile option it would come too late for the tracer
        options: dict[str, Any] = {}
        if on_gpu:
            options = {"max_autotune": True, "triton.cudagraphs": True, "coordinate_descent_tuning": True}
        elif not torch.cpu._is_amx_tile_supported():
            layers.attend = _attend_by_products  # this process runs nothing else
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.recompile_limit = 64
        dit = models.dit.bfloat16()
        models.bf16_vae.to(memory_format=torch.channels_last)

        def guided(state: Tensor, time: Tensor, context: Tensor, text: Tensor, valid: Tensor, scale: float) -> Tensor:
            both = dit.denoise(
                torch.cat([state, state]).bfloat16(), context + dit.time_conditioner(time[None]), text, valid
            )
            positive, negative = both.chunk(2)
            return sampler.guide(positive, negative, scale)

        self._guided = torch.compile(guided, dynamic=False, fullgraph=True, options=options)
        self._decode = torch.compile(lambda latent: models.decode(latent, True), dynamic=False, options=options)

    def encode(self, jobs: Sequence[Job]) -> Texts:
        prompts = [job.prompt.text for job in jobs] + [job.negative_prompt.text for job in jobs]
        hidden, valid = recipe.encode_prompts(self.models, prompts, bf16=True)
        extra = -valid.shape[1] % TOKEN_MULTIPLE  # so that a new prompt doesn't recompile
        return [(F.pad(hidden, (0, 0, 0, extra)), F.pad(valid, (0, extra)))]

    def denoise(self, jobs: Sequence[Job], texts: Texts) -> Tensor:
        dit, ((hidden, valid),) = self.models.dit, texts
        text, global_text = dit.text_conditioner(hidden, valid)
        context = global_text + dit.micro_conditioner(recipe.size_scalars([*jobs, *jobs]).to(self.device))

        def residual(state: Tensor, time: Tensor) -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            return self._guided(state, time.clone(), context, text, valid, jobs[0].guidance)

        mean = self.models.boundary_mean.to(self.device).view(-1, 1, 1)
        return sampler.heun(residual, recipe.starting_noise(self.models, jobs, self.device), mean, jobs[0].steps)

    def decode(self, latent: Tensor) -> Tensor:
        # A batch is faster on a GPU; on a processor it only falls out of the caches.
        return (
            self._decode(latent)
            if self.device.type == "cuda"
            else torch.cat([self._decode(x) for x in latent.split(1)])
        )
