"""Reads a file of prompts, one a line."""

from pathlib import Path

from tsubu_runtime.errors import RequestError
from tsubu_runtime.text import tidy

MAX_BYTES = 64 * 2**20


def read_prompts(path: Path) -> list[tuple[int, str]]:
    """(line number, prompt), without the blank lines."""
    try:
        with path.expanduser().open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"can't read {path}: {error.strerror}; check --prompts-file") from error
    if len(data) > MAX_BYTES:
        raise RequestError(f"{path} is past the limit of {MAX_BYTES // 2**20} MiB; split it")
    if b"\0" in data:
        raise RequestError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8 text")
    prompts = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if prompt := tidy(line.decode("utf-8-sig")):
                prompts.append((number, prompt))
        except UnicodeDecodeError:
            raise RequestError(f"{path}, line {number}, is not UTF-8; save the file as UTF-8 text") from None
    if not prompts:
        raise RequestError(f"{path} has no prompts; write one on each line")
    return prompts
