"""The model card's text preparation: from a prompt to token ids."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from tsubu_runtime.bundle.manifest import MAX_TOKENS

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # Unicode's category Cc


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
    spaced = re.sub(r"[\r\n\t]", " ", unicodedata.normalize("NFC", text))
    return " ".join(_CONTROL.sub("", spaced).split())


class Tokenizer:
    def __init__(self, path: Path, eos_id: int) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
        self._eos_id = eos_id

    def __call__(self, text: str) -> Prompt:
        text = tidy(text)
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        kept = ids[: MAX_TOKENS - 1]
        return Prompt(text, (*kept, self._eos_id), len(ids) - len(kept))
