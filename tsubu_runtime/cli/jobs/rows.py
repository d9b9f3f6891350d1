"""The columns of a job file, and what their cells mean."""

import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request.jobs import parse_size, shown

MAX_NAME_BYTES = 200
"""File systems allow 255, and a name may get a number and a suffix."""

_BLOCK_ROWS = 2048
_NOT_IN_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]')
_WHOLE = re.compile(r"([+-]?\d{1,30})([.,]00?)?")  # 1.000 may be a thousand
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_FORMULA_ERRORS = {"#DIV/0!", "#ERROR!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_OTHER_NAMES = {
    "caption": "prompt",
    "text": "prompt",
    "file_name": "name",
    "neg_prompt": "negative_prompt",
    "negative": "negative_prompt",
    "width": "size",
    "height": "size",
    "resolution": "size",
    "sampling_steps": "steps",
    "num_inference_steps": "steps",
    "cfg_scale": "cfg",
    "guidance": "cfg",
    "guidance_scale": "cfg",
    "scheduler": "sampler",
    "init_image": "image",
    "mask_image": "mask",
    "denoising_strength": "strength",
}


class Row(NamedTuple):
    """None stands for an empty cell."""

    number: int
    """Of its line, or in a CSV of its row as a spreadsheet shows it."""
    prompt: str | None = None
    name: str | None = None
    negative_prompt: str | None = None
    seed: int | None = None
    size: Size | None = None
    steps: int | None = None
    cfg: float | None = None
    sampler: str | None = None
    image: str | None = None
    mask: str | None = None
    strength: float | None = None
    others: Mapping[str, Any] = {}


COLUMNS = Row._fields[1:-1]
_BY_LETTERS = {column.replace("_", ""): column for column in COLUMNS}


class BadRow(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


@dataclass(frozen=True)
class Block:
    """Some thousands of rows, column by column, which Python goes through several times faster than row by row."""

    numbers: Sequence[int]
    columns: Mapping[str, Sequence[Any]]
    """Those of `COLUMNS` that it has."""
    others: Callable[[int], Mapping[str, Any]] = lambda _: {}
    """The other cells of the row at an index."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Row:
        cells = {column: values[index] for column, values in self.columns.items()}
        return Row(self.numbers[index], **cells, others=self.others(index))

    def __iter__(self) -> Iterator[Row]:
        columns = [self.columns.get(column, itertools.repeat(None)) for column in COLUMNS]
        return map(Row, self.numbers, *columns, map(self.others, range(len(self))))


def in_blocks(rows: Iterator[tuple[int, Any]], make: Callable[[Any, Any], Block]) -> Iterator[Block]:
    """`make` gets the numbers and the contents of each block's rows."""
    while some := list(itertools.islice(rows, _BLOCK_ROWS)):
        yield make(*zip(*some, strict=True))


def column_of(heading: str) -> str | None:
    """`Negative Prompt` is `negative_prompt`."""
    return _BY_LETTERS.get(_letters(heading))


def likely_column(heading: str) -> str | None:
    """The column that a heading of no meaning may have been meant as."""
    spellings = _BY_LETTERS | {_letters(name): column for name, column in _OTHER_NAMES.items()}
    close = difflib.get_close_matches(_letters(re.sub(r"[(\[].*", "", heading)), spellings, n=1, cutoff=0.8)
    return spellings[close[0]] if close else None


def parse_column(column: str, cells: Sequence[str], numbers: Sequence[int]) -> list[Any]:
    texts = list(map(str.strip, cells))
    if failed := _FORMULA_ERRORS.intersection(texts):
        index = min(map(texts.index, failed))
        raise BadRow(numbers[index], f"{column}: {texts[index]} is a spreadsheet's error; mend the cell's formula")
    if (parse := _PARSERS.get(column)) is None:
        return [text or None for text in texts]
    values: dict[str, Any] = dict.fromkeys(texts)
    try:
        for text in filter(None, values):
            values[text] = parse(text)
    except RequestError as error:
        raise BadRow(numbers[texts.index(text)], f"{column}: {error}") from None
    return list(map(values.get, texts))


def _letters(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).lower()


def _name(text: str) -> str:
    if found := _NOT_IN_NAME.search(text):
        raise RequestError(f"{shown(text)} has {found[0]!r} in it; write a plain file name, with no folder")
    if text[0] == ".":
        raise RequestError(f"{shown(text)} starts with a dot, which would hide its file; leave that out")
    try:
        length = len(text if text.isascii() else os.fsencode(text))
    except UnicodeEncodeError:
        raise RequestError(f"this locale can't spell {shown(text)} in a file's name; set PYTHONUTF8=1") from None
    if length > MAX_NAME_BYTES:
        raise RequestError(f"{shown(text)} is past the limit of {MAX_NAME_BYTES} bytes; shorten it")
    return text[:-4] if text[-4:].lower() == ".png" else text


def _whole(text: str) -> int:
    if text.isdecimal() and len(text) <= 30:
        return int(text)
    if not (found := _WHOLE.fullmatch(text)):
        raise RequestError(
            f"{shown(text)} is not a whole number in plain digits; write it so, and in a spreadsheet format it as text"
        )
    if found[2] and int(found[1]) > 2**53:
        raise RequestError(f"{shown(text)} has been rounded as a decimal number; write all its digits, and no point")
    return int(found[1])


def _decimal(text: str) -> float:
    """No value reaches a thousand, so a comma can only be a decimal one."""
    if len(text) > 40 or not _DECIMAL.fullmatch(text):
        raise RequestError(f"{shown(text)} is not a number; write one such as 0.5, or leave the cell empty")
    return float(text.replace(",", "."))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "name": _name,
    "seed": _whole,
    "size": parse_size,
    "steps": _whole,
    "cfg": _decimal,
    "sampler": str.lower,
    "strength": _decimal,
}
