"""Prompts in, pictures out."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np

from tsubu_runtime import png
from tsubu_runtime.backends import Backend
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import MAX_TOKENS
from tsubu_runtime.errors import BackendError, Cancelled, RequestError
from tsubu_runtime.process import forks
from tsubu_runtime.process.failures import reporting_memory, suggesting_fewer
from tsubu_runtime.request.jobs import MAX_SEED, Job, Planner, shown, whole_number
from tsubu_runtime.request.pictures import PictureLike
from tsubu_runtime.request.signatures import refuses_other_arguments, require_callback
from tsubu_runtime.sampling import masks
from tsubu_runtime.sampling.noise import generator
from tsubu_runtime.sampling.pacing import steps_to_run
from tsubu_runtime.sampling.previews import Preview
from tsubu_runtime.sampling.rows import from_patches, to_patches
from tsubu_runtime.sampling.selection import choose_backend
from tsubu_runtime.sampling.stages import Encoded, Sources, Stages

OutputType = Literal["pil", "np", "latent"]
type Callback = Callable[[int, int], object]
"""Called with the steps done and the total. Returning False cancels."""
type OnPreview = Callable[[Preview], object]
"""Called for each picture after each of its steps."""

MAX_THREADS = 1024
PHASES = ("encoder", "conditioner", "step", "decoder")
"""The keys of an output's timings. With an edit there is also "vae_encoder"."""

logger = logging.getLogger("tsubu")


@dataclass(frozen=True)
class Output:
    images: Any
    """A list of PIL images, float32 [B, H, W, 3] in [0, 1], or the final state [B, 32, H/16, W/16]."""
    jobs: list[Job]
    timings: dict[str, float]
    """Seconds spent in each stage."""
    evaluations: list[int]
    """For each image, how often the guided network ran."""

    @property
    def seeds(self) -> list[int]:
        return [job.seed for job in self.jobs]

    @property
    def truncated(self) -> list[bool]:
        """For each image, whether its prompt or negative prompt was too long to be read in full."""
        return [bool(job.prompt.dropped or job.negative_prompt.dropped) for job in self.jobs]


def require_output_type(value: Any) -> None:
    if not isinstance(value, str) or value not in get_args(OutputType):
        raise RequestError(f"there is no output_type {shown(value)}; choose from pil, np, latent", "output_type")


class Pipeline:
    """A loaded bundle. Threads may share it; their batches take turns."""

    @refuses_other_arguments
    @reporting_memory()
    def __init__(
        self, bundle: str | os.PathLike[str] | Bundle, backend: str | Backend = "auto", threads: int | None = None
    ) -> None:
        """`threads` is the most cores to use. The default is all that the process's affinity and quota allow."""
        if not isinstance(bundle, str | os.PathLike | Bundle):
            raise RequestError(f"bundle must be the path of a folder, not {type(bundle).__name__}", "bundle")
        if not isinstance(backend, str | Backend):
            raise RequestError(f'backend must be a name, such as "auto", not {type(backend).__name__}', "backend")
        threads = None if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        self.manifest = bundle.manifest
        self.plan = Planner(bundle)
        """Takes the arguments of a call, and gives its checked jobs without running them."""
        chosen = backend if isinstance(backend, Backend) else choose_backend(bundle, backend, threads)
        self.backend, self.precision, self.device = chosen.name, chosen.precision, chosen.device
        self.cost = chosen.target.eight_bits.cost if chosen.target.eight_bits else None
        """In eight bits, how near the build found its pictures to FP32's."""
        self._process = os.getpid()
        self._stages: Stages | None = Stages(bundle, chosen)
        self._lock = threading.Lock()
        self._holder: int | None = None

    @refuses_other_arguments
    def __call__(
        self,
        prompt: str | Sequence[str],
        negative_prompt: str | Sequence[str] | None = "",
        *,
        width: int | None = None,
        height: int | None = None,
        num_inference_steps: int = 28,
        guidance_scale: float = 4.0,
        seed: int | None = None,
        num_images_per_prompt: int = 1,
        sampler: str = "heun",
        tolerance: float | None = None,
        original_size: tuple[int, int] | None = None,
        crops_coords_top_left: tuple[int, int] = (0, 0),
        latents: np.ndarray | None = None,
        image: PictureLike | Sequence[PictureLike] | None = None,
        mask_image: PictureLike | Sequence[PictureLike] | None = None,
        strength: float | None = None,
        output_type: OutputType = "pil",
        callback: Callback | None = None,
        on_preview: OnPreview | None = None,
    ) -> Output:
        """Makes pictures. Image i uses `seed + i`. Pairs have the vertical value first, as in SDXL."""
        jobs = self.plan(
            prompt,
            negative_prompt,
            width=width,
            height=height,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            seed=seed,
            num_images_per_prompt=num_images_per_prompt,
            sampler=sampler,
            tolerance=tolerance,
            original_size=original_size,
            crops_coords_top_left=crops_coords_top_left,
            latents=latents,
            image=image,
            mask_image=mask_image,
            strength=strength,
        )
        if dropped := max(max(job.prompt.dropped, job.negative_prompt.dropped) for job in jobs):
            logger.warning("a prompt is truncated to %d tokens; %d were cut off", MAX_TOKENS - 1, dropped)
        if hint := next(filter(None, map(self.manifest.hint, {job.prompt.text for job in jobs})), None):
            logger.warning("%s", hint)
        return self.run(jobs, output_type, callback, on_preview)

    @refuses_other_arguments
    @reporting_memory()
    def run(
        self,
        jobs: Sequence[Job],
        output_type: OutputType = "pil",
        callback: Callback | None = None,
        on_preview: OnPreview | None = None,
    ) -> Output:
        """Runs jobs of one size from `plan`."""
        jobs = list(self.own(jobs))
        if len({job.batch_key[:2] for job in jobs}) != 1:
            raise RequestError("`run` needs at least one job, and all of one size; `stream` takes any")
        require_callback("callback", callback, "done", "total")
        total, done = sum(map(steps_to_run, self._batches(jobs))), itertools.count(1)

        def after_step() -> None:
            if callback and callback(next(done), total) is False:
                raise Cancelled("the callback cancelled the call")

        outputs = list(self.stream(jobs, output_type, after_step if callback else None, on_preview))
        if len(outputs) == 1:
            return outputs[0]
        images = [image for output in outputs for image in output.images]
        stages = dict.fromkeys(stage for output in outputs for stage in output.timings)
        timings = {stage: sum(output.timings.get(stage, 0) for output in outputs) for stage in stages}
        evaluations = [count for output in outputs for count in output.evaluations]
        with suggesting_fewer(len(jobs)), reporting_memory():
            return Output(images if output_type == "pil" else np.stack(images), jobs, timings, evaluations)

    @refuses_other_arguments
    def stream(
        self,
        jobs: Iterable[Job],
        output_type: OutputType = "pil",
        after_step: Callable[[], None] | None = None,
        on_preview: OnPreview | None = None,
    ) -> Iterator[Output]:
        """Gives one output for each batch, so any number of jobs runs in flat memory."""
        require_output_type(output_type)
        require_callback("after_step", after_step)
        self.require_previews(on_preview)
        encoded: Encoded = {}
        sources: Sources = {}
        for batch in self._batches(self.own(jobs)):
            clock = _Clock()
            with suggesting_fewer(len(batch)), reporting_memory(), self._turn() as stages:
                with clock("encoder"):
                    encoded = stages.encode(batch, encoded)
                if any(job.edit for job in batch):
                    with clock("vae_encoder"):
                        sources = stages.encode_sources(batch, sources)
                with clock("conditioner"):
                    conditions = stages.condition(batch, encoded, sources)
                with clock("step"):
                    samples = stages.sample(batch, conditions, after_step, on_preview)
                with clock("decoder"):
                    if output_type == "latent":
                        arrays = list(from_patches(samples.patches))
                    else:
                        each = zip(samples.patches, batch, strict=True)
                        arrays = [masks.paste(stages.decode(patches), job.edit) for patches, job in each]
            with suggesting_fewer(len(batch)), reporting_memory():
                if output_type == "pil":
                    images: Any = [png.to_image(a, self.parameters(job)) for a, job in zip(arrays, batch, strict=True)]
                else:
                    images = np.asarray(arrays)
            yield Output(images, batch, dict(clock.seconds), samples.evaluations)

    @refuses_other_arguments
    @reporting_memory()
    def decode(self, latents: np.ndarray, output_type: Literal["pil", "np"] = "pil") -> Any:
        """Final states, as `output_type="latent"` gives them, to pictures without parameters."""
        if not isinstance(output_type, str) or output_type not in ("pil", "np"):
            raise RequestError(f"decode has no output_type {shown(output_type)}; choose from pil, np", "output_type")
        pictures: list[Any] = []
        for patches in to_patches(self.plan.latents(latents)):
            with self._turn() as stages:
                pixels = stages.decode(patches)
            pictures.append(png.to_image(pixels, "") if output_type == "pil" else pixels)
        return pictures if output_type == "pil" else np.stack(pictures)

    @refuses_other_arguments
    def noise(self, seed: int, width: int | None = None, height: int | None = None) -> np.ndarray:
        """[1, 32, H/16, W/16]: as `latents`, it gives the seed's picture."""
        (job,) = self.plan("", width=width, height=height, seed=whole_number("seed", seed, 0, MAX_SEED))
        return generator(self.manifest)(job.seed, (1, *job.framing.latent_shape(self.manifest.boundary_mean.shape[0])))

    def require_previews(self, on_preview: OnPreview | None) -> None:
        require_callback("on_preview", on_preview, "preview")
        if on_preview and not self.manifest.has_previews:
            raise RequestError("this bundle has no previews; build it again with this tsubu", "on_preview")

    def own(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Passes on jobs that this bundle can run, and refuses anything else."""
        if not isinstance(jobs, Iterable):
            raise RequestError("jobs must be a list of what this pipeline's `plan` gives", "jobs")
        for job in jobs:
            self.plan.check(job)
            yield job

    @refuses_other_arguments
    def parameters(self, job: Job) -> str:
        """The text that a job's PNG carries."""
        self.plan.check(job)
        return png.parameters(job, self.manifest, self.backend, self.precision)

    @property
    def inherited(self) -> bool:
        """Whether it was opened before this process forked. It can then plan, but not run."""
        return self._process != os.getpid()

    def require_own_process(self) -> None:
        """Call it before taking any lock: a thread that the fork left behind may hold that."""
        if self.inherited:
            raise BackendError(f"this pipeline was opened before the process forked; {forks.REMEDY}")

    def close(self) -> None:
        """Waits for the batch in progress, then frees the back end."""
        if self.inherited:
            return
        with self._exclusive():
            if self._stages:
                self._stages.backend.close()
            self._stages = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise RequestError("a pipeline can't be pickled or copied; pass its bundle's path, and open one in each worker")

    def _batches(self, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        for _, alike in itertools.groupby(jobs, lambda job: job.batch_key):
            while batch := list(itertools.islice(alike, self.manifest.limits.max_batch)):
                yield batch

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self.require_own_process()
        if self._holder == threading.get_ident():
            raise RequestError(
                "a callback can't call or close its own pipeline; return False from it to cancel", "callback"
            )
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None

    @contextmanager
    def _turn(self) -> Iterator[Stages]:
        with self._exclusive():
            if self._stages is None:
                raise RequestError("this pipeline is closed; open a new one")
            yield self._stages


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = time.perf_counter() - start
