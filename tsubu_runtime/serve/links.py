"""The pictures behind `url`: kept for a few minutes, in bounded memory, under names that can't be guessed."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Protocol

from pydantic import HttpUrl, ValidationError

from tsubu_runtime.errors import RequestError

FILES = "/v1/images/files"  # under /v1, which may be all that a proxy passes on
LIFETIME = 300  # seconds
MAX_BYTES = 256 * 2**20  # twice the largest reply
MAX_FILES = 1024


class LinkStore(Protocol):
    """Either call raises `Unavailable` while a store in another process is out of reach."""

    async def keep(self, files: list[bytes], suffix: str) -> list[str]:
        """Gives each file's name."""

    async def fetch(self, name: str) -> bytes | None: ...


class _File(NamedTuple):
    content: bytes
    expires: float


class MemoryStore:
    """Past a limit, the oldest files go early. It has no lock, so only one event loop may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._files: OrderedDict[str, _File] = OrderedDict()
        self._bytes = 0

    async def keep(self, files: list[bytes], suffix: str) -> list[str]:
        names = [f"{secrets.token_hex(16)}.{suffix}" for _ in files]
        for name, content in zip(names, files, strict=True):
            self._files[name] = _File(content, self._clock() + LIFETIME)
            self._bytes += len(content)
        self._trim()
        return names

    async def fetch(self, name: str) -> bytes | None:
        self._trim()
        return self._files[name].content if name in self._files else None

    def _trim(self) -> None:
        while self._files:
            name, oldest = next(iter(self._files.items()))
            if oldest.expires > self._clock() and self._bytes <= MAX_BYTES and len(self._files) <= MAX_FILES:
                return
            del self._files[name]
            self._bytes -= len(oldest.content)


def public_root(text: str) -> str:
    """The server's address as its clients know it, with no slash at the end. Their base URL, with `/v1`, will do."""
    try:
        url = HttpUrl(text)
    except ValidationError:
        url = None
    if url is None or any(part is not None for part in (url.username, url.password, url.query, url.fragment)):
        raise RequestError(
            "the public URL must be an http or https address with no login, query or fragment, "
            "such as https://example.com/tsubu"
        )
    return str(url).rstrip("/").removesuffix("/v1")
