"""One batch of jobs through the four stages."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tsubu_runtime.backends import Arrays, Backend
from tsubu_runtime.bundle.folder import Bundle, bf16_to_fp32
from tsubu_runtime.bundle.manifest import PATCH, Stage
from tsubu_runtime.bundle.tokenizer import Prompt
from tsubu_runtime.errors import NumericalError
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling import noise
from tsubu_runtime.sampling.rows import Rows, pad, to_patches

Encoded = Mapping[tuple[int, ...], np.ndarray]
"""Token ids to the encoder's output [L, width]."""


class Stages:
    """Not thread-safe; `Pipeline` holds the lock."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        manifest, table = bundle.manifest, bundle.table
        self.backend = backend
        self._embeddings = bundle.rows(manifest.embeddings)
        self._empty: Encoded = {(manifest.eos_id,): table(manifest.empty_hidden)}
        self._mean = table(manifest.boundary_mean)
        self._samplers = {name: (table(entry.rows), table(entry.starts)) for name, entry in manifest.samplers.items()}
        self._rope = {(b.width, b.height): {"cos": table(b.cos), "sin": table(b.sin)} for b in manifest.buckets}
        for name, (rows, starts) in self._samplers.items():
            for steps in range(manifest.limits.min_steps, manifest.limits.max_steps + 1):
                if steps + 1 >= len(starts) or not 0 <= int(starts[steps]) < int(starts[steps + 1]) - 1 < len(rows):
                    raise bundle.damaged(f"{name} has no schedule for {steps} steps")

    def encode(self, prompts: Iterable[Prompt], known: Encoded) -> Encoded:
        """Runs the encoder on the prompts that are neither empty nor `known`."""
        wanted, found = dict.fromkeys(prompt.ids for prompt in prompts), {**known, **self._empty}
        if missing := [ids for ids in wanted if ids not in found]:
            embeddings = pad([bf16_to_fp32(self._embeddings(ids)) for ids in missing])
            hidden = self.backend.run("encoder", {"embeddings": embeddings})["hidden"]
            found |= {ids: state[: len(ids)] for ids, state in zip(missing, hidden, strict=True)}
            self._require_finite("encoder", [found[ids] for ids in missing])
        return {ids: found[ids] for ids in wanted}

    def schedule(self, job: Job) -> np.ndarray:
        """One row for each evaluation: its time, then the step's six coefficients."""
        rows, starts = self._samplers[job.sampler]
        return rows[starts[job.steps] : starts[job.steps + 1]]

    def condition(self, job: Job, rows: Rows, encoded: Encoded) -> Arrays:
        outputs = self.backend.run("conditioner", rows.conditioner_inputs(encoded, self.schedule(job)[1:, 0]))
        self._require_finite("conditioner", outputs.values())
        return outputs | rows.routing

    def sample(self, jobs: Sequence[Job], conditions: Arrays, after_step: Callable[[], None] | None) -> np.ndarray:
        """The final state as patches [B, H/32, W/32, 128]."""
        framing, steps, schedule = jobs[0].framing, jobs[0].steps, self.schedule(jobs[0])
        shape = (len(self._mean), 2 * framing.height // PATCH, 2 * framing.width // PATCH)
        latents = [noise.randn(int(job.seed), shape) if job.latent is None else job.latent for job in jobs]
        start = to_patches(np.stack(latents))
        state = start.reshape(len(jobs), -1, start.shape[-1])
        # At time 0 the network has no weight in the velocity, so the first row needs no evaluation.
        velocity = self._mean.repeat(4) - state
        inputs = conditions | self._rope[framing.width, framing.height]
        inputs |= {"state": state + schedule[0, 5] * velocity, "previous": velocity}

        def after_evaluation(index: int) -> None:
            evaluations = len(schedule) - 1
            for _ in range(index * steps // evaluations, (index + 1) * steps // evaluations):
                assert after_step
                after_step()

        timeline, coefficients = inputs.pop("timeline"), np.ascontiguousarray(schedule[1:, 1:])
        state = self.backend.sample(inputs, timeline, coefficients, after_evaluation if after_step else None)
        self._require_finite("step", [state])
        return state.reshape(start.shape)

    def decode(self, patches: np.ndarray) -> np.ndarray:
        """One image's patches to RGB [H, W, 3] in [0, 1]. A batch would cost memory and gain no speed."""
        pixels = self.backend.run("decoder", {"patches": patches[None]})["pixels"][0]
        self._require_finite("decoder", [pixels])
        return np.clip(pixels, 0, 1, out=pixels)

    def _require_finite(self, stage: Stage, arrays: Iterable[np.ndarray]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            backend = self.backend
            remedy = (
                "repeat the command that built the bundle with `--precision bf16`, which has FP32's range"
                if backend.precision == "fp16"
                else "check the bundle with `tsubu-export verify`"
            )
            raise NumericalError(
                f"the {stage} stage gave NaN or infinity on {backend.name} {backend.precision}; {remedy}"
            )
