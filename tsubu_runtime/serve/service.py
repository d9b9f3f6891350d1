"""One bundle's life in a server: load, warm up, make pictures, drain."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsubu_runtime.batching import MAX_QUEUE, Batcher, Unavailable
from tsubu_runtime.bundle.folder import Bundle, find_bundle
from tsubu_runtime.bundle.hub import Progress
from tsubu_runtime.bundle.manifest import Cost
from tsubu_runtime.pipeline import OnPreview, Output, Pipeline
from tsubu_runtime.request.jobs import Job, Planner
from tsubu_runtime.serve import links
from tsubu_runtime.serve.metrics import Metrics

KEY_VARIABLE = "TSUBU_API_KEY"


@dataclass(frozen=True)
class Settings:
    engines: str | Path | None = None
    backend: str = "auto"
    threads: int | None = None
    max_queue: int = MAX_QUEUE
    max_batch: int | None = None
    allow_anonymous: bool = False
    fit_sizes: bool = False
    public_url: str | None = None

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


def api_key() -> str:
    """Empty when there is none. It is no setting, so that it stays out of command lines and config files."""
    return os.environ.get(KEY_VARIABLE, "").strip()


class Service:
    """Requests can be checked as soon as it exists, and run between `start` and `drain`."""

    def __init__(
        self, settings: Settings, store: links.LinkStore | None = None, progress: Progress | None = None
    ) -> None:
        """Replicas behind one address need a `store` in common."""
        self.settings = settings
        self.store = store or links.MemoryStore()
        self.public_root = None if settings.public_url is None else links.public_root(settings.public_url)
        self.bundle = Bundle(settings.engines or find_bundle(), progress=progress)
        self.plan = Planner(self.bundle)
        self.metrics = Metrics(lambda: self._batcher.pending if self._batcher else 0)
        model = self.bundle.manifest.model
        self.identity: dict[str, Any] = {"hash": model.hash, "snapshot": model.snapshot}
        """What makes the pictures. The back end and its precision join it once they are loaded."""
        self.cost: Cost | None = None
        self._batcher: Batcher | None = None
        self._draining = False

    @property
    def ready(self) -> bool:
        return self._batcher is not None and not self._draining

    @property
    def alive(self) -> bool:
        return not (self._batcher and self._batcher.broken)

    async def start(self) -> Pipeline:
        settings = self.settings
        pipe = await asyncio.to_thread(Pipeline, self.bundle, settings.backend, settings.threads)
        self.identity |= {"backend": pipe.backend, "precision": pipe.precision}
        self.cost = pipe.cost
        labels = {"model": pipe.manifest.model.name} | self.identity
        self.metrics.model.info({name: str(value) for name, value in labels.items()})
        batcher = Batcher(
            pipe, max_queue=settings.max_queue, max_batch=settings.max_batch, on_batch=self.metrics.record_batch
        )
        warm_up = pipe.plan("warm-up", num_inference_steps=pipe.manifest.limits.min_steps, seed=0)
        await asyncio.to_thread(pipe.run, warm_up)  # a call would log a hint about that prompt
        self._batcher = batcher
        return pipe

    async def run(self, jobs: list[Job], on_preview: OnPreview | None = None) -> Output:
        if self._batcher is None:
            raise Unavailable("the model is still loading; try again shortly")
        output = await self._batcher.run(jobs, "pil", on_preview)
        self.metrics.queue_seconds.observe(output.timings["queue"])
        return output

    async def drain(self) -> None:
        self._draining = True
        if self._batcher:
            await self._batcher.aclose()
