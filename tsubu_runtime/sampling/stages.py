"""One batch of jobs through a bundle's stages."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tsubu_runtime.backends import Arrays, Backend
from tsubu_runtime.backends.workspace import Workspace
from tsubu_runtime.bundle.contract import with_defaults
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.errors import NumericalError
from tsubu_runtime.request.edits import Edit
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling import loop, masks, noise
from tsubu_runtime.sampling.pacing import Pacer, steps_to_run
from tsubu_runtime.sampling.previews import Preview
from tsubu_runtime.sampling.rows import Rows, pad, to_patches

type Encoded = Mapping[tuple[int, ...], np.ndarray]
"""Token ids to the encoder's output [L, width]."""
type Sources = Mapping[Edit, np.ndarray]
"""Edits to their pictures as the sampler's state [N, 128]."""


@dataclass(frozen=True)
class Samples:
    patches: np.ndarray  # [B, H/32, W/32, 128]
    evaluations: list[int]


class Stages:
    """Not thread-safe; `Pipeline` holds the lock. The jobs of a batch have one `batch_key`."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        manifest, table = bundle.manifest, bundle.table
        self.backend = backend
        self._damaged, self._stages, self._loop = bundle.damaged, manifest.stages, manifest.loop
        self._embeddings = bundle.embeddings(manifest.embeddings_for(backend.target))
        self._empty: Encoded = {(manifest.eos_id,): table(manifest.empty_hidden)}
        self._channels = manifest.boundary_mean.shape[0]
        self._noise = noise.generator(manifest)
        self._colours = table(manifest.preview) if manifest.preview else None
        self._samplers = {name: (table(entry.rows), table(entry.starts)) for name, entry in manifest.samplers.items()}
        self._rope = {(b.width, b.height): {"cos": table(b.cos), "sin": table(b.sin)} for b in manifest.buckets}
        for name, (rows, starts) in self._samplers.items():
            for steps in range(manifest.limits.min_steps, manifest.limits.max_steps + 1):
                if steps + 1 >= len(starts) or not 0 <= int(starts[steps]) < int(starts[steps + 1]) - 1 < len(rows):
                    raise bundle.damaged(f"{name} has no schedule for {steps} steps")

    def encode(self, jobs: Sequence[Job], known: Encoded) -> Encoded:
        """Runs the encoder on the prompts that are neither empty nor `known`."""
        wanted, found = dict.fromkeys(prompt.ids for prompt in Rows.of(jobs).texts), {**known, **self._empty}
        for texts in self._groups([ids for ids in wanted if ids not in found]):
            embeddings = pad([self._embeddings(ids) for ids in texts])
            hidden = self.backend.run("encoder", {"embeddings": embeddings})["hidden"]
            found |= {ids: state[: len(ids)] for ids, state in zip(texts, hidden, strict=True)}
            self._require_finite("encoder", [found[ids] for ids in texts])
        return {ids: found[ids] for ids in (*wanted, *self._empty)}

    def encode_sources(self, jobs: Sequence[Job], known: Sources) -> Sources:
        """Runs the VAE's encoder on the pictures of the edits that aren't `known`."""
        edits = dict.fromkeys(job.edit for job in jobs if job.edit)
        return {edit: known[edit] if edit in known else self._encode_source(edit) for edit in edits}

    def condition(self, jobs: Sequence[Job], encoded: Encoded, sources: Sources) -> list[Arrays]:
        """What the loop starts from, for each group of images that run together."""
        return [self._condition(group, encoded, sources) for group in self._groups(jobs)]

    def sample(
        self,
        jobs: Sequence[Job],
        conditions: list[Arrays],
        after_step: Callable[[], None] | None,
        on_preview: Callable[[Preview], object] | None = None,
    ) -> Samples:
        """`after_step` is called `steps_to_run(jobs)` times, spread evenly over the groups."""
        framing, steps, length = jobs[0].framing, jobs[0].steps, len(self._schedule(jobs[0]))
        groups, states, evaluations = self._groups(jobs), [], []
        pacer = Pacer(groups, after_step)
        for group, tensors in zip(groups, conditions, strict=True):
            counts, reached = np.zeros(len(group), int), np.array([job.first_step for job in group])
            with self.backend.workspace(tensors) as workspace:
                for progress in loop.follow(self._loop, workspace, length, steps):
                    counts[:], before = progress[:, loop.EVALUATIONS], reached
                    reached = np.broadcast_to(progress[:, loop.STEPS_DONE].astype(int).clip(max=steps), len(group))
                    if on_preview:
                        for preview in self._previews(group, workspace, before, reached):
                            on_preview(preview)
                    pacer.advance(int(reached.min() - before.min()))
                states.append(workspace.read(self._loop.result))
            evaluations += counts.tolist()
            self._require_finite("step", states[-1:])
        grid = (len(jobs), framing.height // PATCH, framing.width // PATCH, -1)
        return Samples(np.concatenate(states).reshape(grid), evaluations)

    def decode(self, patches: np.ndarray) -> np.ndarray:
        """One image's patches to RGB [H, W, 3] in [0, 1]. A batch would cost memory and gain no speed."""
        pixels = self.backend.run("decoder", {"patches": patches[None]})["pixels"][0]
        self._require_finite("decoder", [pixels])
        return np.clip(pixels, 0, 1, out=pixels)

    def _encode_source(self, edit: Edit) -> np.ndarray:
        pixels = np.ascontiguousarray(edit.pixels[None] / np.float32(255))
        patches = self.backend.run("vae_encoder", {"pixels": pixels})["patches"]
        self._require_finite("vae_encoder", [patches])
        return patches.reshape(-1, patches.shape[-1])

    def _previews(
        self, jobs: Sequence[Job], workspace: Workspace, before: np.ndarray, now: np.ndarray
    ) -> list[Preview]:
        """One for each step that an image has finished. An evaluation can finish two."""
        if (now <= before).all() or self._loop.estimate is None or self._colours is None:
            return []
        estimates = workspace.read(self._loop.estimate)
        return [
            Preview(job, step + 1 - job.first_step, steps_to_run([job]), estimate, self._colours)
            for job, estimate, first, last in zip(jobs, estimates, before, now, strict=True)
            for step in range(first, last)
        ]

    def _groups[Item](self, items: Sequence[Item]) -> list[Sequence[Item]]:
        return [items] if items and self.backend.batches else [[item] for item in items]

    def _schedule(self, job: Job) -> np.ndarray:
        rows, starts = self._samplers[job.sampler]
        return rows[starts[job.steps] : starts[job.steps + 1]]

    def _condition(self, jobs: Sequence[Job], encoded: Encoded, sources: Sources) -> Arrays:
        tensors = self._host_tensors(jobs, encoded)
        if any(job.edit for job in jobs):
            tensors |= self._edit_tensors(jobs, tensors["noise"], sources)
        for stage in self._loop.before:
            self._complete(stage, tensors)
            outputs = self.backend.run(stage, {name: tensors[name] for name in self._stages[stage].inputs})
            self._require_finite(stage, outputs.values())
            tensors |= outputs
        try:
            tensors |= {name: tensors[table][0] for name, table in self._loop.scanned.items()}
        except KeyError as error:
            raise self._damaged(f"nothing gives the loop its {error}") from None
        made: set[str] = set()
        for stage in self._loop.body:
            self._complete(stage, tensors, made)
            made |= self._stages[stage].outputs.keys()
        return tensors

    def _host_tensors(self, jobs: Sequence[Job], encoded: Encoded) -> Arrays:
        framing, rows, schedule = jobs[0].framing, Rows.of(jobs), self._schedule(jobs[0])
        shape = framing.latent_shape(self._channels)
        latents = [self._noise(int(job.seed), shape) if job.latent is None else job.latent for job in jobs]
        columns = {name: at if isinstance(at, int) else slice(*at) for name, at in self._loop.columns.items()}
        return {
            **rows.routing,
            **rows.text_inputs(encoded),
            **self._rope[framing.width, framing.height],
            **{name: np.ascontiguousarray(schedule[:, at]) for name, at in columns.items()},
            "noise": to_patches(np.stack(latents)).reshape(len(jobs), -1, 4 * self._channels),
            "first_step": np.array([job.first_step for job in jobs], np.float32),
            "tolerance": np.array([job.tolerance for job in jobs], np.float32),
        }

    def _edit_tensors(self, jobs: Sequence[Job], noise: np.ndarray, sources: Sources) -> Arrays:
        """A plain job among them gets the defaults."""
        shape = jobs[0].framing.latent_shape(self._channels)
        return {
            "source": np.stack([sources[job.edit] if job.edit else own for job, own in zip(jobs, noise, strict=True)]),
            "kept": to_patches(np.stack([masks.kept_cells(job.edit, shape) for job in jobs])).reshape(noise.shape),
        }

    def _complete(self, stage: str, tensors: Arrays, made_later: Collection[str] = ()) -> None:
        """Adds the defaults of the stage's inputs."""
        try:
            in_loop = [self._stages[name] for name in (*self._loop.before, *self._loop.body)]
            tensors |= with_defaults(self._stages[stage], tensors, in_loop)
            lacking = [name for name in self._stages[stage].inputs if name not in tensors and name not in made_later]
        except KeyError as error:
            lacking = [error.args[0]]
        if lacking:
            raise self._damaged(f"nothing gives the {stage} stage its {lacking[0]}")

    def _require_finite(self, stage: str, arrays: Iterable[np.ndarray]) -> None:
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
