"""Reads a file of prompts, one a line."""

import re
from collections.abc import Iterator
from pathlib import Path

from tsubu_runtime.errors import RequestError
from tsubu_runtime.process.paths import expand_home

MAX_BYTES = 64 * 2**20
_PROMPT = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\ufeff].*")
"""A line, from its first character that is no space, control character or BOM."""


class PromptFile:
    """Gives (line number, prompt). It holds only the file's text, which may have millions of lines."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, _read(path)
        self._count = sum(1 for _ in _PROMPT.finditer(self._text))
        if not self._count:
            raise RequestError(f"{path} has no prompts; write one on each line")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return self._numbered(_PROMPT.finditer(self._text))

    def longer_than(self, characters: int) -> Iterator[tuple[int, str]]:
        """Skips the short lines far faster than a loop over all would."""
        lines = re.finditer(rf"^.{{{characters + 1},}}", self._text, re.MULTILINE)
        prompts = (_PROMPT.search(self._text, *line.span()) for line in lines)
        return self._numbered(found for found in prompts if found and len(found[0]) > characters)

    def _numbered(self, prompts: Iterator[re.Match[str]]) -> Iterator[tuple[int, str]]:
        number, position = 1, 0
        for prompt in prompts:
            number += self._text.count("\n", position, prompt.start())
            position = prompt.end()
            yield number, prompt[0]


def _read(path: Path) -> str:
    try:
        with expand_home(path).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"can't read {path}: {error.strerror}; check --prompts-file") from error
    if len(data) > MAX_BYTES:
        raise RequestError(f"{path} is past the limit of {MAX_BYTES // 2**20} MiB; split it")
    if b"\0" in data:
        raise RequestError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8 text")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {number}, is not UTF-8; save the file as UTF-8 text") from None
