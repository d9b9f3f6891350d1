"""The model card's text preparation: from a prompt to token ids."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import xxhash

from tsubu_runtime.bundle.manifest import MAX_TOKENS
from tsubu_runtime.bundle.merges import TabledTokenizer, take_apart
from tsubu_runtime.process import cache
from tsubu_runtime.version import __version__

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # Unicode's category Cc
_AFTER_UNICODE_14 = re.compile(
    r"([\U00010efd-\U00010eff\U00011f41\U00011f42\U0001e08f\U0001e4ec-\U0001e4ef"  # 15
    r"\u0897\U000105c0-\U000105ff\U00010d69-\U00010d6d\U00011380-\U000113ff"  # 16
    r"\U00016100-\U0001613f\U00016d40-\U00016d7f\U0001e5ee\U0001e5ef"
    r"\u1acf-\u1aeb\U00010efa\U00010efb\U0001e6c0-\U0001e6ff])"  # 17
)
"""The later marks and scripts that NFC would reorder or compose."""
_LEAST_BYTES = 2**20
"""A smaller tokenizer loads too quickly to be worth caching."""


@dataclass(frozen=True)
class Prompt:
    text: str
    """As the model reads it: one tidy line."""
    ids: tuple[int, ...]
    dropped: int
    """Tokens cut from the end."""

    @property
    def empty(self) -> bool:
        return len(self.ids) == 1


def tidy(text: str) -> str:
    spaced = re.sub(r"[\r\n\t]", " ", _nfc(text))
    return " ".join(_CONTROL.sub("", spaced).split())


def _nfc(text: str) -> str:
    """As of Unicode 14, so that a prompt has the same tokens on every Python and in libtsubu."""
    return "".join(unicodedata.normalize("NFC", piece) for piece in _AFTER_UNICODE_14.split(text))


class Tokenizer:
    def __init__(self, path: Path, eos_id: int) -> None:
        self._encode = _load(path.read_bytes())
        self._eos_id = eos_id

    def __call__(self, text: str) -> Prompt:
        text = tidy(text)
        ids = self._encode(text)
        kept = ids[: MAX_TOKENS - 1]
        return Prompt(text, (*kept, self._eos_id), len(ids) - len(kept))


def _load(definition: bytes) -> Callable[[str], list[int]]:
    key = "merges", __version__, xxhash.xxh3_128_hexdigest(definition)  # another version may have another layout
    if known := cache.fetch(key):
        return TabledTokenizer(bytes(known[0])).encode
    whole = tokenizers.Tokenizer.from_buffer(definition)
    if len(definition) >= _LEAST_BYTES:
        cache.store(key, lambda: take_apart(definition))
    return lambda text: whole.encode(text, add_special_tokens=False).ids
