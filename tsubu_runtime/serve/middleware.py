"""What every request passes before its body is read."""

import contextlib
import hmac
import ipaddress
import logging
import os
import re
import time
import uuid
from dataclasses import dataclass

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tsubu_runtime.serve.errors import Refusal, internal_error
from tsubu_runtime.serve.links import FILES
from tsubu_runtime.serve.metrics import Metrics
from tsubu_runtime.serve.service import KEY_VARIABLE

GENERATIONS = "/v1/images/generations"
ASSETS = "/docs/assets"
MAX_BODY = 2**20  # twice the two longest prompts, with every character escaped
CLIENT_LEFT = 499  # nginx's status for it

# Clients download a picture without their key, so its name is the secret.
_OPEN = re.compile(rf"/|/healthz|/readyz|/docs|/openapi\.json|({ASSETS}|{FILES})/[\w.-]+")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
access_log = logging.getLogger("tsubu.access")


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


@dataclass(frozen=True, repr=False)
class Guard:
    """Turns away strangers and oversized bodies."""

    app: ASGIApp
    key: str
    allow_anonymous: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self._check_caller(Request(scope))
            _check_body(Request(scope))
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        received = 0

        async def counting() -> Message:  # a chunked body declares no length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_length(received)
            return message

        await self.app(scope, counting, send)

    def _check_caller(self, request: Request) -> None:
        if self.key:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(token.strip().encode("latin-1"), os.fsencode(self.key))
            if not (right and scheme.lower() == "bearer") and not _OPEN.fullmatch(_path(request.scope)):
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        elif not self.allow_anonymous:
            # A foreign page can point its own name at 127.0.0.1, but the Host header then still has that name.
            # The address matters under Ray, whose proxy listens wherever its own config says.
            name = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")
            address, _ = request.scope.get("server") or ("", 0)
            if not (is_loopback(name) and is_loopback(address)):
                message = f"a server with no API key answers only as localhost; start it with {KEY_VARIABLE} set"
                raise Refusal(403, "host_not_allowed", message)


def _check_body(request: Request) -> None:
    _check_length(int(request.headers.get("content-length", 0)))
    # A browser lets a foreign page post forms and plain text, but JSON only with a CORS consent that is never given.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and _path(request.scope) == GENERATIONS and kind != "application/json":
        raise Refusal(400, "invalid_content_type", "send the body as JSON, with `Content-Type: application/json`")


def _check_length(length: int) -> None:
    if length > MAX_BODY:
        raise Refusal(413, "body_too_large", f"the body is past the limit of {MAX_BODY} bytes; shorten it")


@dataclass(frozen=True)
class Metering:
    """Gives each response an id, and counts and logs those for pictures. Nothing that a client wrote is logged."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, request_id, status = time.perf_counter(), uuid.uuid4().hex, CLIENT_LEFT
        for_pictures, connected = _path(scope) == GENERATIONS, True

        async def receiving() -> Message:
            nonlocal connected
            message = await receive()
            connected = message["type"] != "http.disconnect"
            return message

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"] if connected else CLIENT_LEFT  # FastAPI answers half a body with 400
                MutableHeaders(scope=message).update(_HEADERS | {"X-Request-Id": request_id})
            await send(message)

        try:
            await self.app(scope, receiving, sending)
        except Exception:
            if status == CLIENT_LEFT:  # nothing was sent yet
                await internal_error().response()(scope, receive, sending)
            raise  # for the server to log
        finally:
            if for_pictures:
                seconds = time.perf_counter() - start
                self.metrics.record_request(status, seconds)
                access_log.info("id=%s status=%d seconds=%.3f", request_id, status, seconds)
