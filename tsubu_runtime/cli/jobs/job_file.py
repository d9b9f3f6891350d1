"""What `--prompts-file` names: JSONL, CSV or one prompt a line, from a file or a pipe."""

import codecs
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tsubu_runtime.cli.jobs.csv_table import CsvTable, find_header
from tsubu_runtime.cli.jobs.jsonl_table import JsonlTable, starts_as_jsonl
from tsubu_runtime.cli.jobs.rows import BadRow, Block, Row, in_blocks, likely_column
from tsubu_runtime.cli.jobs.settings import Settings
from tsubu_runtime.cli.prompt_file import STANDARD_INPUT, PromptFile, label, read_utf8
from tsubu_runtime.errors import RequestError
from tsubu_runtime.process.paths import expand_home

_FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}

logger = logging.getLogger("tsubu")


class JobFile:
    """Iterate over it, any number of times, for its `Row`s. A malformed one raises a `RequestError` that says where.

    It holds only the file's text, which may have millions of rows. Whether a value suits a bundle is not its concern.
    """

    def __init__(self, path: Path) -> None:
        """The path `-` is standard input."""
        data, self.label = read_utf8(path), label(path)
        is_pipe = path == STANDARD_INPUT or not expand_home(path).is_file()
        self.folder = Path() if is_pipe else expand_home(path).parent
        """Where the paths in its cells start."""
        self.lines: PromptFile | None = None
        """Its prompts, if it is only one prompt a line."""
        self._table: CsvTable | JsonlTable | None = None
        self.unit = "line"
        """What a row's number counts."""

        table = data.replace(codecs.BOM_UTF8, b"").rstrip(b"\x1a")  # joined files have a BOM each; DOS adds an end mark
        format = _FORMATS.get(path.suffix.lower())
        if not format and (likely := _likely_format(table)):
            if is_pipe:
                format = likely
            else:
                logger.warning(
                    "%s is read as one prompt a line; if it is %s, name it .%s", path, likely.upper(), likely
                )
        if format == "jsonl":
            self._table = JsonlTable(table)
        elif format == "csv":
            self.unit = "row"
            if not (header := find_header(table)):
                raise RequestError(
                    f"{self.label} has no column named prompt; add a row of headings, "
                    "or name the file .txt if it is one prompt a line"
                )
            with self._placing():
                self._table = CsvTable(table, header)
        elif re.match(rb'\s*\[\s*[{"]', table) and table.rstrip().endswith(b"]"):
            raise RequestError(f"{self.label} is a JSON array; write one object on each line, and name it .jsonl")
        else:
            if is_pipe and (header := find_header(table)):
                logger.warning(
                    "%s is read as one prompt a line; if it is CSV, start it at its line %d", self.label, header.number
                )
            self.lines = PromptFile(path, data)

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[Block]:
        """The same rows, for work on whole columns. There is at least one."""
        empty = True
        with self._placing():
            for block in self._table.blocks() if self._table else self._blocks_of_lines():
                empty = False
                yield block
        if empty:
            raise RequestError(f"{self.label} has no prompts; write one in each {self.unit}")

    def place(self, number: int) -> str:
        """Such as `jobs.csv, row 7`."""
        return f"{self.label}, {self.unit} {number}"

    def warn_of_headings(self) -> None:
        """Those that look like a setting, but aren't one. Call it once the rows have been read."""
        headings = list(self._table.other_headings) if self._table else []
        if options := [heading for heading in headings if heading in Settings._fields]:
            logger.warning("%s: only the command sets %s, not a column", self.label, ", ".join(options))
        for heading in headings:
            if column := likely_column(heading):
                logger.warning("%s: %r only passes into the record; did you mean %s?", self.label, heading, column)

    def _blocks_of_lines(self) -> Iterator[Block]:
        return in_blocks(iter(self.lines or ()), lambda numbers, prompts: Block(numbers, {"prompt": prompts}))

    @contextmanager
    def _placing(self) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            raise RequestError(f"{self.place(error.number)}: {error}") from None


def _likely_format(data: bytes) -> str | None:
    if starts_as_jsonl(data):
        return "jsonl"
    header = find_header(data)
    return "csv" if header and (header.number == 1 or header.known > 1) else None
