"""Bodies that hold pictures: received in bounded memory, and decoded a few at a time."""

import asyncio
import json
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request
from pydantic import ValidationError

from tsubu_runtime.serve import errors
from tsubu_runtime.serve.departures import while_connected
from tsubu_runtime.serve.errors import Refusal
from tsubu_runtime.serve.forms import Form
from tsubu_runtime.serve.middleware import FORM, MAX_BODY, media_type
from tsubu_runtime.serve.schema import VariationRequest

MAX_HELD = 256 * 2**20  # of all the bodies that are arriving or waiting to be decoded
DECODERS = 2

_BASE64 = (string.ascii_letters + string.digits + "+/\\").encode()  # some JSON writers escape each slash


class Uploads:
    """It has no lock, so only one event loop may use it."""

    def __init__(self) -> None:
        self.held = 0
        # Unlike a semaphore's, a thread's place stays taken when its client leaves, until the decoding has ended.
        self._decoders = ThreadPoolExecutor(DECODERS, "tsubu-decoder")

    async def read[Body: VariationRequest, Result](
        self, request: Request, kind: type[Body], decode: Callable[[Body], Result]
    ) -> Result:
        """`decode` runs on another thread. What it gives must not keep the body."""
        is_form, share = media_type(request) == FORM, 0
        body = Form(request.headers["content-type"]) if is_form else _Json()

        def work() -> Result:
            return decode(_validated(kind, body.fields(), strict=not is_form))  # a form has only text

        try:
            async for chunk in request.stream():
                share += self._hold(len(chunk))
                await asyncio.to_thread(body.write, chunk)
            share += self._hold(MAX_BODY)  # so that small files can't wait in any number
            return await while_connected(request.receive, asyncio.wrap_future(self._decoders.submit(work)))
        finally:
            self.held -= share
            body.close()

    def _hold(self, size: int) -> int:
        if self.held + size > MAX_HELD:
            message = "the server holds too many uploads; try again shortly"
            raise Refusal(429, "too_many_uploads", message, headers={"Retry-After": "1"})
        self.held += size
        return size


class _Json:
    """Like a `Form`."""

    def __init__(self) -> None:
        self._content, self._structure = bytearray(), 0

    def write(self, chunk: bytes) -> None:
        # Parsed, brackets and commas take many times their size, so only base64 may be long.
        self._structure += len(chunk.translate(None, _BASE64))
        if self._structure > MAX_BODY:
            raise Refusal(413, "body_too_large", "the body is too long for what is not base64 in it; shorten it")
        self._content += chunk

    def fields(self) -> Any:
        try:
            return json.loads(self._content)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "invalid_json", f"the body is not valid JSON: {error}") from None

    def close(self) -> None:
        self._content = bytearray()


def _validated[Body: VariationRequest](kind: type[Body], fields: Any, strict: bool) -> Body:
    try:
        return kind.model_validate(fields, strict=strict)
    except ValidationError as error:
        raise errors.invalid_fields(error.errors(), kind) from None
