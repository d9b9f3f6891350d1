"""CSV as spreadsheets export it."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tsubu_runtime.cli.jobs.rows import BadRow, Block, column_of, in_blocks, parse_column

_HEADER_WITHIN = 50
"""Rows, so that a title and notes may come first."""
_WHOLE_LINE = "\0"
"""A delimiter that no file has. With only one column, programs don't agree on what needs quotes."""
_PROMPT_HEADINGS = frozenset(["prompt", "Prompt", "PROMPT"])
_TOTALS = frozenset(["total", "totals", "grand total", "sum"])


class Header(NamedTuple):
    number: int
    delimiter: str
    headings: list[str]

    @property
    def known(self) -> int:
        return len(set(map(column_of, self.headings)) - {None})


def find_header(data: bytes) -> Header | None:
    """Of the first rows with a `prompt` cell, by any delimiter, the first that has other cells too."""
    start, found = data[: 2**16].decode(errors="ignore"), []
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(itertools.islice(rows, _HEADER_WITHIN), 1):
            if any(column_of(cell) == "prompt" for cell in cells):
                found.append(Header(number, delimiter if len(cells) > 1 else _WHOLE_LINE, _trimmed(cells)))
    return min(found, key=lambda header: (len(header.headings) == 1, header.number, -header.known), default=None)


class CsvTable:
    def __init__(self, data: bytes, header: Header) -> None:
        self._data, self._header = data, header
        self._columns: dict[str, int] = {}
        self.other_headings: dict[str, int] = {}
        for place, heading in enumerate(header.headings):
            column = column_of(heading)
            places, name = (
                (self._columns, column) if column else (self.other_headings, heading or f"column_{place + 1}")
            )
            if places.setdefault(name, place) != place:
                raise BadRow(header.number, f"two columns are named {name!r}; rename or delete one")

    def blocks(self) -> Iterator[Block]:
        return in_blocks(self._rows(), self._block)

    def _block(self, numbers: Sequence[int], rows: Sequence[list[str]]) -> Block:
        cells = list(zip(*rows, strict=True))
        columns = {column: parse_column(column, cells[place], numbers) for column, place in self._columns.items()}
        others = self.other_headings.items()
        return Block(numbers, columns, lambda index: {name: rows[index][place].strip() for name, place in others})

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Those below the header that aren't blank, each as wide as the header."""
        number, delimiter, headings = self._header
        width, prompt = len(headings), self._columns["prompt"]
        lines = io.TextIOWrapper(io.BytesIO(self._data), "utf-8")
        for _ in itertools.islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), number):
            pass  # a title's quotes needn't pair up
        last = number, headings
        try:
            for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
                number += 1
                if not _PROMPT_HEADINGS.isdisjoint(cells) and self._is_the_header(cells, number):
                    continue
                if len(cells) != width:
                    cells = _fitted(cells, width, number)
                text = cells[prompt].strip()
                if (text and text != headings[prompt]) or _trimmed(cells) not in ([], headings):
                    yield (last := (number, cells))
        except csv.Error as error:
            if "field limit" in str(error):
                problem = f"a cell is past {csv.field_size_limit()} characters; close its quote, or shorten it"
            else:
                problem = "a quote isn't closed at the end of its cell; put the cell in quotes, and double those inside"
            raise BadRow(number + 1, problem) from None
        number, cells = last
        if width > 1 and _TOTALS.intersection(cells[place].strip().rstrip(":").lower() for place in (0, prompt)):
            raise BadRow(number, "it looks like a row of totals; delete it, or if it is a prompt, move it up")

    def _is_the_header(self, cells: list[str], number: int) -> bool:
        """Files that were joined repeat it. Under other headings, the rows below would be misread."""
        again = self._header._replace(headings=_trimmed(cells))
        own, other = ([column_of(name) or name.lower() for name in each.headings] for each in (self._header, again))
        if own != other and (again.known > 1 or sorted(own) == sorted(other)):
            raise BadRow(number, f"it has other headings than row {self._header.number}; use one set throughout")
        return own == other


def _trimmed(cells: list[str]) -> list[str]:
    texts = [cell.strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _fitted(cells: list[str], width: int, number: int) -> list[str]:
    if "".join(cells[width:]).strip():
        raise BadRow(
            number,
            f"it has {len(_trimmed(cells))} cells under {width} headings; "
            "put quotes around a cell that has the delimiter in it, or give each column a heading",
        )
    return cells[:width] + [""] * (width - len(cells))
