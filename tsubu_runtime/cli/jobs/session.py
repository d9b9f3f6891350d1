"""One `tsubu-run`, from its settings to its files. All that can be refused is refused before the engines load."""

import logging
from contextlib import ExitStack
from typing import NamedTuple

from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.cli import console
from tsubu_runtime.cli.jobs.archive import Archive
from tsubu_runtime.cli.jobs.checks import check_command, check_rows, give_hint, read_ahead
from tsubu_runtime.cli.jobs.drawing import Save, draw
from tsubu_runtime.cli.jobs.job_file import JobFile
from tsubu_runtime.cli.jobs.names import Names
from tsubu_runtime.cli.jobs.order import Order
from tsubu_runtime.cli.jobs.record import Record
from tsubu_runtime.cli.jobs.resume import Earlier, resume
from tsubu_runtime.cli.jobs.settings import Settings
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.cli.progress import Report
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.process.exits import closed_unless_exiting
from tsubu_runtime.request.jobs import MAX_SEED, Planner, whole_number

logger = logging.getLogger("tsubu")


class Engines(NamedTuple):
    name: str
    bundle: Bundle
    backend: str
    threads: int | None


def carry_out(
    command: Settings,
    copies: int,
    file: JobFile | None,
    engines: Engines,
    *,
    output: str,
    resuming: bool,
    made_on: str | None,
    verbose: bool,
) -> None:
    """`made_on` is the back end and precision of the picture that is being remade."""
    plan = Planner(engines.bundle)
    seed = check_command(command, copies, plan, has_file=file is not None)
    order = Order(engines.bundle.manifest, command, copies, file).with_seed(seed)
    names = Names(order)
    first_rows = read_ahead(order, plan)
    total = check_rows(order, plan, names) * copies
    whole_number("seed", seed, 0, MAX_SEED - total + 1)
    names.require_distinct()
    destination = Destination(output)
    names.require_folder(destination)
    give_hint(order, first_rows)

    with ExitStack() as held:
        record, earlier = None, Earlier()
        if resuming:
            order, record, earlier = resume(order, total, destination, seed_is_drawn=command.seed is None)
        elif file or total > 1:
            names.require_free(destination)
            record = Record.create(destination)
        if record:
            held.callback(record.close)
            if earlier.recorded:
                console.errors.print(f"{record.path}: {earlier.made} of {total} made already")
        if earlier.made == total:
            return

        pipe = held.enter_context(closed_unless_exiting(_load(engines, order)))
        for other in sorted(({made_on} if made_on else earlier.backends) - {f"{pipe.backend} {pipe.precision}"}):
            logger.warning("the earlier work ran on %s, so pixels may differ slightly from what that would give", other)
        save: Save = (
            Archive(order, destination, record, earlier, {"backend": pipe.backend, "precision": pipe.precision}).save
            if record
            else lambda _, stem, data: destination.save(stem, data)
        )
        with Report(total - earlier.made, verbose, resumable=record is not None) as report:
            draw(pipe, order, earlier, save, report)


def _load(engines: Engines, order: Order) -> Pipeline:
    bundle = engines.bundle
    bundle.expected_size = next(order.pictures()).settings.size or bundle.expected_size
    pipe = Pipeline(bundle, engines.backend, engines.threads)
    where = f"{pipe.backend} ({pipe.precision}, {pipe.device})"
    console.errors.print(f"{engines.name} on {where}, seed {order.command.seed}")
    if pipe.cost:
        console.errors.print(f"In {pipe.precision}, {pipe.cost}")
    return pipe
