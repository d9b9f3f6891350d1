"""A multipart form, read as it arrives, into the fields that the same request would have in JSON."""

import contextlib
import io
import re
from dataclasses import dataclass, field
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from tsubu_runtime.request.pictures import MAX_BYTES
from tsubu_runtime.serve.errors import Refusal, file_too_large
from tsubu_runtime.serve.schema import MAX_DATA_URL, EditRequest

_MOST_PARTS = 100
_PICTURES = ("image", "images", "mask")
# OpenAI's clients spell a list `name[]`, an object `name[key]` and a list of objects `name[][key]`.
_NAME = re.compile(r"(?P<field>[^\[]*)(?P<list>\[\d*\])?(?:\[(?P<key>.*)\])?")


@dataclass
class _Part:
    name: str
    in_list: bool
    key: str | None
    is_file: bool
    content: io.BytesIO = field(default_factory=io.BytesIO)

    def value(self) -> Any:
        """Only a picture's file stays bytes. None is a field that was left empty."""
        content = self.content.getvalue()
        if self.name in _PICTURES and self.is_file:
            return content
        with contextlib.suppress(UnicodeDecodeError):
            text = content.decode("utf-8-sig")
            return {self.key: text} if self.key else text if text or self.name == "prompt" else None
        # A picture may come with no file name, and under a wrong name it gets the right one from validation.
        if self.name in _PICTURES or self.name not in EditRequest.model_fields:
            return content
        raise Refusal(400, "invalid_value", f"{self.name} is not UTF-8 text; send it as UTF-8", self.name)


class Form:
    """Unlike Starlette's, it limits each file as it arrives, notices a missing end, and writes nothing to disk."""

    def __init__(self, content_type: str) -> None:
        self._parts: list[_Part] = []
        self._header, self._disposition, self._ended = bytearray(), b"", False
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise _malformed("its Content-Type has no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_content,
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise _malformed("its boundary is too long") from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise _malformed("it can't be parsed") from None

    def fields(self) -> dict[str, Any]:
        if not self._ended:  # a mask that was cut off would otherwise go unnoticed
            raise _malformed("it ends before its last boundary")
        values: dict[str, list[Any]] = {}
        for part in self._parts:
            if (value := part.value()) is not None:
                values.setdefault(part.name, []).append(value)
        lists = {part.name for part in self._parts if part.in_list}
        merged = {name: _merged(each) for name, each in values.items() if name not in lists}
        return values | merged

    def close(self) -> None:
        """Frees the files now. The parser refers back to this form, so they would wait for the garbage collector."""
        self._parts = []

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _on_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        name = _NAME.fullmatch(options.get(b"name", b"").decode(errors="replace"))
        if not (name and name["field"]):
            raise _malformed("a part has no name that can be read")
        if len(self._parts) == _MOST_PARTS:
            raise _malformed(f"it has more than {_MOST_PARTS} parts")
        self._parts.append(_Part(name["field"], bool(name["list"]), name["key"], bool(options.get(b"filename"))))

    def _on_content(self, data: bytes, start: int, end: int) -> None:
        part = self._parts[-1]
        if part.content.tell() + end - start > (MAX_BYTES if part.is_file else MAX_DATA_URL):
            raise file_too_large(part.name)
        part.content.write(data[start:end])

    def _on_end(self) -> None:
        self._ended = True


def _merged(values: list[Any]) -> Any:
    """Of the parts with one name: an object's keys, a single value, or else a list."""
    if all(isinstance(value, dict) for value in values):
        return {key: text for value in values for key, text in value.items()}
    return values[0] if len(values) == 1 else values


def _malformed(cause: str) -> Refusal:
    message = f"the body is not a valid form: {cause}; let your HTTP client write the form and its Content-Type"
    return Refusal(400, "invalid_form", message)
