"""Keeps the engine busy: one thread plans the next batch, and another saves the last."""

import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from tsubu_runtime import png
from tsubu_runtime.cli.jobs.checks import READ_AHEAD, warn_of_truncation
from tsubu_runtime.cli.jobs.order import Order, Picture
from tsubu_runtime.cli.jobs.resume import Earlier
from tsubu_runtime.cli.jobs.saver import Saver
from tsubu_runtime.cli.outputs import file_stem
from tsubu_runtime.cli.progress import Report
from tsubu_runtime.errors import RequestError
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.request.jobs import Job

type Save = Callable[[Picture, str, bytes], Path]
"""Takes a picture, the stem of its file's name and its PNG."""
type _Batch = list[tuple[Picture, Job]]

_DRAW_ALONE = ("openvino", "cpu")
"""Back ends on which a picture's bytes don't depend on its batch."""

logger = logging.getLogger("tsubu")


def draw(pipe: Pipeline, order: Order, earlier: Earlier, save: Save, report: Report) -> None:
    def write(picture: Picture, job: Job, image: Image.Image) -> Path:
        return save(picture, picture.name or file_stem(job), png.encode(image))

    def after_step() -> None:
        report.step()
        saver.collect()

    skipped: set[int] = set()
    with (
        Saver(2 * order.manifest.limits.max_batch, report.saved) as saver,
        closing(_one_ahead(_planned(pipe, order, earlier, skipped))) as batches,
    ):
        for batch in batches:
            jobs = [job for _, job in batch]
            wanted = [not earlier.has(picture) for picture, _ in batch]
            report.start_batch(sum(wanted), max(job.steps - job.first_step for job in jobs))
            # A call for each batch: a longer one would reuse texts that a resumed run encodes in other company.
            (output,) = pipe.stream(jobs, after_step=after_step)
            report.timings(output.timings, output.evaluations)
            for (picture, job), image, is_wanted in zip(batch, output.images, wanted, strict=True):
                if is_wanted:
                    saver.add(partial(write, picture, job, image))
    if skipped:
        raise RequestError(
            f"{len(skipped)} row{'s were' if len(skipped) > 1 else ' was'} skipped, as the warnings say; "
            "mend that, and repeat the command with --resume"
        )


def _planned(pipe: Pipeline, order: Order, earlier: Earlier, skipped: set[int]) -> Iterator[_Batch]:
    """A row whose image turns out not to decode is skipped, since the rest of the night's work doesn't need it."""
    for batch in order.batches():
        if not (missing := [picture for picture in batch if not earlier.has(picture)]):
            continue
        jobs: dict[int, Job] = {}
        planned = []
        for picture in missing if pipe.backend in _DRAW_ALONE else batch:
            row, seed = picture.row, picture.settings.seed
            assert seed is not None
            if row.number in skipped:
                continue
            if not picture.copy and picture.position >= READ_AHEAD * order.copies:
                warn_of_truncation(order, row, pipe.plan)
            try:
                if row.number not in jobs:
                    (jobs[row.number],) = pipe.plan(**picture.settings.arguments())
                planned.append((picture, replace(jobs[row.number], seed=seed)))
            except RequestError as error:
                if not order.file:
                    raise
                logger.warning("%sskipped: %s", order.place(row), error)
                skipped.add(row.number)
        if planned:
            yield planned


def _one_ahead(batches: Iterator[_Batch]) -> Generator[_Batch, None, None]:
    with ThreadPoolExecutor(1, "tsubu-plan") as thread:
        coming = thread.submit(lambda: next(batches, None))
        while batch := coming.result():
            coming = thread.submit(lambda: next(batches, None))
            yield batch
