"""JSON Lines: one object for each row."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from tsubu_runtime.cli.jobs.rows import BadRow, Block, column_of, in_blocks, parse_column
from tsubu_runtime.request.jobs import shown

_REMEDY = 'write one object on each line, such as {"prompt": "a red fox"}'


def starts_as_jsonl(data: bytes) -> bool:
    return re.match(rb'\s*\{\s*"[^"\n]*"\s*:', data) is not None


class JsonlTable:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.other_headings: dict[str, None] = {}
        """Of the rows read so far."""

    def blocks(self) -> Iterator[Block]:
        return in_blocks(self._rows(), self._block)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(io.BytesIO(self._data), 1):
            try:
                row = from_json(line, cache_strings="keys")
            except ValueError as error:
                if not line.decode().strip():
                    continue
                problem = re.sub(r" at line \d+ column", " at column", str(error)).removesuffix(" at column 0")
                raise BadRow(number, f"it is not JSON ({problem}); {_REMEDY}") from None
            if not isinstance(row, dict):
                raise BadRow(number, f"it is not a JSON object; {_REMEDY}")
            yield number, row

    def _block(self, numbers: Sequence[int], rows: Sequence[dict[str, Any]]) -> Block:
        known = {key: column for key in self._keys(rows) if (column := column_of(key))}
        cells: dict[str, list[str]] = {}
        for key, column in known.items():
            values = [row.get(key, "") for row in rows]
            kinds = set(map(type, values))
            texts = list(map(str, values) if kinds <= {str, int} else map(_as_cell, values, numbers, [key] * len(rows)))
            cells[column] = list(map(_either, cells[column], texts, numbers)) if column in cells else texts
        columns = {column: parse_column(column, texts, numbers) for column, texts in cells.items()}
        return Block(numbers, columns, lambda index: {k: v for k, v in rows[index].items() if k not in known})

    def _keys(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        keys = sorted(set().union(*rows))
        if len(self.other_headings) < 100:  # they only serve hints
            self.other_headings |= {key: None for key in keys[:100] if not column_of(key)}
        return keys


def _as_cell(value: Any, number: int, key: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas' empty cell
        return ""
    if isinstance(value, bool | list | dict):
        raise BadRow(number, f"{key} is {shown(value)}; write one string or number, or null")
    return str(value)


def _either(first: str, second: str, number: int) -> str:
    if first and second:
        raise BadRow(number, "it has one key in two spellings; delete one")
    return first or second
