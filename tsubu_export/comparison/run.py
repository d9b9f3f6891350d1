"""Draws every row of a job file with every bundle. All is checked before the first loads, and one loads at a time."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, PngImagePlugin

from tsubu_export.comparison.sheet import Label, Sheet
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import MAX_TOKENS
from tsubu_runtime.cli.jobs.job_file import JobFile
from tsubu_runtime.cli.jobs.order import Order, Picture
from tsubu_runtime.cli.jobs.settings import Settings
from tsubu_runtime.errors import RequestError
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.request.jobs import Job, Planner

MAX_ROWS = 500
logger = logging.getLogger("tsubu")


class Comparison:
    def __init__(self, bundles: Sequence[Bundle], file: JobFile, settings: Settings) -> None:
        """`settings` are for the cells that a row leaves empty. The first bundle chooses the sizes."""
        rows = list(itertools.islice(file, MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise RequestError(f"{file.label} is past the limit of {MAX_ROWS} prompts on one sheet; split it")
        file.warn_of_headings()
        order = Order(bundles[0].manifest, settings, 1, file)
        pictures = _pictures(order)
        tolerance = min(bundle.manifest.tolerance for bundle in bundles)
        self._bundles, self._jobs = bundles, [_plan(bundle, order, pictures, tolerance) for bundle in bundles]
        for row, job in zip(rows, self._jobs[0], strict=True):
            if job.prompt.dropped:
                logger.warning("%s: the prompt is truncated to %d tokens", file.place(row.number), MAX_TOKENS - 1)
        sizes = [(job.framing.width, job.framing.height) for job in self._jobs[0]]
        self._headings, self._captions = _headings(bundles), list(map(_caption, self._jobs[0]))
        self._sheet = Sheet(self._headings, self._captions, sizes)

    def draw(self, backend: str, threads: int | None, report: Callable[[str], None]) -> Image.Image:
        for column, (bundle, jobs) in enumerate(zip(self._bundles, self._jobs, strict=True)):
            report(f"Loading {bundle.name}")
            rows = itertools.count()
            with Pipeline(bundle, backend, threads) as pipe:
                for output in pipe.stream(jobs):
                    for picture, row in zip(output.images, rows, strict=False):
                        self._sheet.put(row, column, picture)
                    report(f"Drew {row + 1} of {len(jobs)} on {pipe.backend} {pipe.precision}")
        return self._sheet.image

    def text(self) -> PngImagePlugin.PngInfo:
        """The labels in full, since the sheet's font has only Latin letters and a long prompt is cut short."""
        chunks = PngImagePlugin.PngInfo()
        for key, labels in (("columns", self._headings), ("rows", self._captions)):
            chunks.add_itxt(key, "\n".join(f"{text} ({details})" for text, details in labels))
        return chunks


def _pictures(order: Order) -> list[Picture]:
    for row in order.rows():
        with _placing(order.place(row)):
            order.settings(row)
    return list(order.pictures())


def _plan(bundle: Bundle, order: Order, pictures: list[Picture], tolerance: float) -> list[Job]:
    plan, jobs = Planner(bundle), list[Job]()
    for picture in pictures:
        with _placing(f"{order.place(picture.row)}with {bundle.name}: "):
            jobs += plan(**picture.settings._replace(tolerance=tolerance).arguments())
    return jobs


@contextmanager
def _placing(place: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{place}{error}") from None


def _headings(bundles: Sequence[Bundle]) -> list[Label]:
    """Bundles of one name get their folders' names too."""
    names, headings = [bundle.manifest.model.name for bundle in bundles], []
    for bundle in bundles:
        model, folder = bundle.manifest.model, Path(bundle.name).name
        name = model.name if names.count(model.name) == 1 or folder == model.name else f"{model.name} in {folder}"
        headings.append((name, f"snapshot {model.snapshot}, {model.hash}"))
    return headings


def _caption(job: Job) -> Label:
    details = f"seed {job.seed}, {job.steps} {job.sampler} steps, CFG {job.guidance:g}"
    return job.prompt.text, details + (f", negative: {job.negative_prompt.text}" if job.negative_prompt.text else "")
