"""Refuses a bad row before the engines load, however far down it is."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tsubu_runtime.bundle.manifest import MAX_TOKENS
from tsubu_runtime.cli.jobs.names import Names
from tsubu_runtime.cli.jobs.order import Order
from tsubu_runtime.cli.jobs.rows import Block, Row
from tsubu_runtime.cli.jobs.settings import Settings, size_of_picture
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request.jobs import MAX_SEED, Planner, whole_number

READ_AHEAD = 1000
"""Rows whose truncation is reported before the first picture. That of later ones is reported in their turn."""
_ANY_IMAGE = np.zeros((1, 1, 3), np.uint8)

logger = logging.getLogger("tsubu")


def check_command(command: Settings, copies: int, plan: Planner, has_file: bool) -> int:
    """Gives its seed, which is drawn if it has none."""
    if has_file and command.image is None:  # the rows may have the images
        command = command._replace(mask=None, strength=None)
    for path, argument in ((command.image, "image"), (command.mask, "mask_image")):
        if path:
            size_of_picture(path, argument)
    job = plan(**command.arguments(), num_images_per_prompt=copies)[0]
    _warn_of_dropped("", "prompt", job.prompt.dropped)
    _warn_of_dropped("--negative-prompt: ", "prompt", job.negative_prompt.dropped)
    return job.seed


def read_ahead(order: Order, plan: Planner) -> list[Row]:
    """Gives the first rows, and warns of those that are truncated."""
    rows = []
    for row in itertools.islice(order.file or (), READ_AHEAD):
        with _placing(order, row):
            warn_of_truncation(order, row, plan)
        rows.append(row)
    return rows


def check_rows(order: Order, plan: Planner, names: Names) -> int:
    """Gives their number, and tells `names` of theirs."""
    if not (file := order.file):
        return 1
    count, has_images = 0, order.command.image is not None
    if file.lines:
        count = len(file.lines)
        for number, prompt in file.lines.longer_than(order.manifest.limits.max_prompt_characters):
            _check_row(order, Row(number, prompt), plan)
    else:
        for block in file.blocks():
            _check_block(order, block, plan)
            names.add(block.columns.get("name", ()))
            count += len(block)
            has_images = has_images or any(block.columns.get("image", ()))
    if not has_images:
        plan(**order.command.arguments())  # refuses a mask or a strength that no row has a use for
    file.warn_of_headings()
    return count


def give_hint(order: Order, first_rows: Sequence[Row]) -> None:
    """For the first prompt that needs one."""
    typed = [("", order.command.prompt)]
    rows = ((order.place(row), row.prompt) for row in first_rows)
    for place, prompt in itertools.chain(typed, rows):
        if hint := order.manifest.hint(prompt or ""):
            logger.warning("%s%s", place, hint)
            return


def warn_of_truncation(order: Order, row: Row, plan: Planner) -> None:
    for what, text in (("prompt", row.prompt), ("negative prompt", row.negative_prompt)):
        if text:
            _warn_of_dropped(order.place(row), what, plan.tokenize(text).dropped)


def _warn_of_dropped(place: str, what: str, dropped: int) -> None:
    if dropped:
        logger.warning("%sthe %s is truncated to %d tokens; %d were cut off", place, what, MAX_TOKENS - 1, dropped)


def _check_block(order: Order, block: Block, plan: Planner) -> None:
    """Planning a row takes far longer than reading it. Where the extreme rows pass, the others would."""
    try:
        for index in _extremes(block, order.manifest.limits.max_prompt_characters):
            _check_row(order, block[index], plan)
        if any(any(block.columns.get(column, ())) for column in ("image", "mask", "strength")):
            _check_edits(order, block, plan)
    except RequestError:
        for row in block:  # to name the first
            _check_row(order, row, plan)
        raise


def _extremes(block: Block, max_characters: int) -> set[int]:
    found: set[int] = set()
    for column, values in block.columns.items():
        if column in ("size", "sampler"):
            chosen = set(values)
        elif column in ("seed", "steps", "cfg", "strength"):
            numbers = set(values) - {None}
            chosen = {min(numbers, default=None), max(numbers, default=None)}
        elif column in ("prompt", "negative_prompt"):
            longest = max(filter(None, values), key=len, default="")
            chosen = {longest} if len(longest) > max_characters else set()
        else:
            continue
        found.update(map(values.index, chosen))
    prompts = block.columns.get("prompt", [None])
    return found | {prompts.index(None)} if None in prompts else found


def _check_edits(order: Order, block: Block, plan: Planner) -> None:
    """Reads every picture's header, and plans one row of each kind."""
    kinds = {}
    for row in block:
        settings = order.settings(row)
        if settings.mask:
            size_of_picture(settings.mask, "mask_image")
        kinds[settings.size, settings.image is None, settings.mask is None, row.strength is None] = row
    for row in kinds.values():
        _check_row(order, row, plan)


def _check_row(order: Order, row: Row, plan: Planner) -> None:
    with _placing(order, row):
        settings = order.settings(row)
        arguments = settings.arguments()
        if settings.image:  # decoding waits for the row's turn
            arguments |= {"image": _ANY_IMAGE, "mask_image": None}
            if settings.mask:
                size_of_picture(settings.mask, "mask_image")
        plan(**arguments)
        whole_number("seed", settings.seed, 0, MAX_SEED - order.copies + 1)


@contextmanager
def _placing(order: Order, row: Row) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{order.place(row)}{error}", error.argument) from None
