"""Shares one pipeline between the tasks of an asyncio service, and batches what they ask for."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np

from tsubu_runtime.errors import BundleError, Cancelled, NumericalError, RequestError, TsubuError
from tsubu_runtime.pipeline import OnPreview, Output, OutputType, Pipeline, require_output_type
from tsubu_runtime.process.failures import reporting
from tsubu_runtime.request.jobs import Job, whole_number
from tsubu_runtime.request.pictures import PictureLike
from tsubu_runtime.request.signatures import refuses_other_arguments, require_callback
from tsubu_runtime.sampling.previews import Preview

MAX_QUEUE = 64
_FAILURES_WHEN_BROKEN = 3


class QueueFull(TsubuError):
    """Nothing of the request was queued."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds that the last batch took: about when there will be room."""


class Unavailable(TsubuError):
    """Work came before the start or after the close."""


@dataclass(eq=False)
class _Request:
    output_type: OutputType
    size: int
    on_preview: OnPreview | None
    queued_at: float = field(default_factory=time.perf_counter)
    images: dict[int, Any] = field(default_factory=dict)
    evaluations: dict[int, int] = field(default_factory=dict)
    timings: Counter[str] = field(default_factory=Counter)
    outcome: Future[None] = field(default_factory=Future)
    """Never marked as running, so that the caller can cancel it at any time."""


@dataclass(frozen=True, eq=False)
class _Picture:
    request: _Request
    index: int
    job: Job

    @property
    def key(self) -> object:
        return self.job.batch_key, self.request.output_type


class Batcher:
    """Runs the oldest waiting picture, together with those that can share its batch.

    Nothing waits for company: a batch is what gathered while the one before ran. The pipeline gets a thread of its own,
    which goes from batch to batch without the event loop. Cancelling a task cancels its pictures.
    """

    @refuses_other_arguments
    def __init__(
        self,
        pipe: Pipeline,
        *,
        max_queue: int = MAX_QUEUE,
        max_batch: int | None = None,
        on_batch: Callable[[Output], None] | None = None,
    ) -> None:
        """`max_queue` counts pictures, waiting or running. `on_batch` runs on the pipeline's thread: keep it short."""
        if not isinstance(pipe, Pipeline):
            raise RequestError(f"pipe must be a Pipeline, not {type(pipe).__name__}; open one first", "pipe")
        require_callback("on_batch", on_batch, "output")
        limits = pipe.manifest.limits
        max_batch = limits.max_batch if max_batch is None else max_batch
        self.max_queue = whole_number("max_queue", max_queue, 1, limits.max_images)
        self.max_batch = whole_number("max_batch", max_batch, 1, limits.max_batch)
        self._pipe, self._on_batch = pipe, on_batch
        self._worker = ThreadPoolExecutor(1, "tsubu-batcher")
        self._lock = threading.Lock()
        self._pictures: list[_Picture] = []  # oldest first; each stays until it is made or its request ends
        self._working = self._closed = False
        self._failures, self._batch_seconds = 0, 0.0

    @property
    def pending(self) -> int:
        """Pictures waiting or running."""
        return len(self._pictures)

    @property
    def broken(self) -> bool:
        """Whether the back end fails run after run, as it does once a GPU is lost. Only a new process mends that."""
        return self._failures >= _FAILURES_WHEN_BROKEN

    @refuses_other_arguments
    async def __call__(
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
        on_preview: OnPreview | None = None,
    ) -> Output:
        """Takes a `Pipeline`'s arguments, but for the callback."""
        self._pipe.require_own_process()
        jobs = await asyncio.to_thread(
            self._pipe.plan,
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
        return await self.run(jobs, output_type, on_preview)

    @refuses_other_arguments
    async def run(
        self, jobs: Sequence[Job], output_type: OutputType = "pil", on_preview: OnPreview | None = None
    ) -> Output:
        """Runs jobs from `Pipeline.plan`. The timings are those of the batches that they were in, and `queue`.

        `on_preview` is called on the event loop, so it can neither hold up nor fail the other requests of a batch.
        """
        self._pipe.require_own_process()
        require_output_type(output_type)
        jobs = list(self._pipe.own(jobs))
        self._pipe.require_previews(on_preview)
        soon = asyncio.get_running_loop().call_soon_threadsafe
        show = (lambda preview: soon(on_preview, preview)) if on_preview else None
        request = _Request(output_type, len(jobs), show)
        self._admit([_Picture(request, index, job) for index, job in enumerate(jobs)])
        try:
            await asyncio.wrap_future(request.outcome)
        finally:
            request.outcome.cancel()
            self._forget(lambda picture: picture.request is request)
        images = [request.images[index] for index in range(len(jobs))]
        evaluations = [request.evaluations[index] for index in range(len(jobs))]
        timings = {"queue": time.perf_counter() - request.queued_at - request.timings.total(), **request.timings}
        return Output(images if output_type == "pil" else np.stack(images), jobs, timings, evaluations)

    async def aclose(self) -> None:
        """Refuses new work, and waits for what was accepted. The pipeline stays open."""
        if self._pipe.inherited:
            return
        with self._lock:
            self._closed = True
        await asyncio.to_thread(self._worker.shutdown)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __reduce__(self) -> NoReturn:
        raise RequestError("a batcher can't be pickled or copied; open a Pipeline and a Batcher in each worker")

    def _admit(self, pictures: list[_Picture]) -> None:
        if not 1 <= len(pictures) <= self.max_queue:
            raise RequestError(
                f"a request may have 1 to {self.max_queue} pictures, not {len(pictures)}; split it",
                "num_images_per_prompt",
            )
        with self._lock:
            if self._closed:
                raise Unavailable("the service is shutting down; try again shortly")
            if self.pending + len(pictures) > self.max_queue:
                message = f"the queue holds {self.pending} of its {self.max_queue} pictures; try again shortly"
                raise QueueFull(message, self._batch_seconds)
            if not self._working:
                with reporting("the batcher", "start its thread"):
                    self._worker.submit(self._work)
                self._working = True
            self._pictures += pictures

    def _forget(self, gone: Callable[[_Picture], bool]) -> None:
        with self._lock:
            self._pictures = [picture for picture in self._pictures if not gone(picture)]

    def _next_batch(self) -> list[_Picture]:
        with self._lock:
            wanted = [picture for picture in self._pictures if not picture.request.outcome.done()]
            self._working = bool(wanted)
        return [picture for picture in wanted if picture.key == wanted[0].key][: self.max_batch]

    def _work(self) -> None:
        while batch := self._next_batch():
            self._run(batch)

    def _run(self, batch: list[_Picture]) -> None:
        requests = list(dict.fromkeys(picture.request for picture in batch))

        def still_wanted(*_: int) -> bool:
            return not all(request.outcome.done() for request in requests)

        # Copies, since two requests may have sent the same job.
        owners = {replace(picture.job): picture for picture in batch}

        def pass_on(preview: Preview) -> None:
            picture = owners[preview.job]
            if picture.request.on_preview and not picture.request.outcome.done():
                with contextlib.suppress(RuntimeError):  # its event loop has closed
                    picture.request.on_preview(replace(preview, job=picture.job))

        if not still_wanted():
            return
        try:
            on_preview = pass_on if any(request.on_preview for request in requests) else None
            output = self._pipe.run(list(owners), requests[0].output_type, still_wanted, on_preview)
            output = replace(output, jobs=[picture.job for picture in batch])
            if self._on_batch:
                self._on_batch(output)
        except Cancelled:
            return
        except Exception as error:
            if len(batch) == 1:
                # An edit can fail to read its own stage while all else works.
                only_edits = batch[0].job.edit and isinstance(error, BundleError)
                self._failures += not (only_edits or isinstance(error, NumericalError | RequestError))
                with contextlib.suppress(InvalidStateError):  # the caller has just left
                    requests[0].outcome.set_exception(error)
                return
        else:
            self._deliver(batch, requests, output)
            return
        # One picture's NaN, or too little memory for so many, fails them all. Alone, each meets only its own fate.
        for picture in batch:
            self._run([picture])

    def _deliver(self, batch: list[_Picture], requests: list[_Request], output: Output) -> None:
        self._failures, self._batch_seconds = 0, sum(output.timings.values())
        self._forget(batch.__contains__)
        for picture, image, count in zip(batch, output.images, output.evaluations, strict=True):
            picture.request.evaluations[picture.index] = count
            picture.request.images[picture.index] = image
        for request in requests:
            request.timings.update(output.timings)
            if len(request.images) == request.size:
                with contextlib.suppress(InvalidStateError):
                    request.outcome.set_result(None)
