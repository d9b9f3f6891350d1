"""Every failure in OpenAI's shape. Its client retries 408, 409, 429 and 5xx, so bad input never gets those."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tsubu_runtime.batching import QueueFull, Unavailable
from tsubu_runtime.errors import NumericalError, RequestError, TsubuError
from tsubu_runtime.request.pictures import MAX_BYTES
from tsubu_runtime.serve import hints
from tsubu_runtime.serve.schema import ImageRequest

logger = logging.getLogger("tsubu")

CLIENT_LEFT = 499  # nginx's status for it
_LONGEST_RETRY = 60  # OpenAI's clients don't honour a much longer one
_LONGEST_NAME, _MOST_NAMES = 64, 10  # of the unknown fields that a message quotes
_FIELD_OF_ARGUMENT = {"num_images_per_prompt": "n", "width": "size", "height": "size", "mask_image": "mask"}


class Refusal(HTTPException):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    def body(self) -> dict[str, Any]:
        status = self.status_code
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        # `json.dumps` escapes to ASCII, so it can also quote a name that is not valid Unicode.
        return Response(json.dumps(self.body()), self.status_code, self.headers, "application/json")


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return refusal(error).response()

    for kind in (HTTPException, RequestValidationError, ClientDisconnect, TsubuError):
        app.add_exception_handler(kind, handle)


def refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            message = f"{error.detail}; /docs describes the API"
            return Refusal(error.status_code, "invalid_request", message, headers=error.headers)
        case RequestValidationError():
            return _malformed(error)
        case ClientDisconnect():
            return Refusal(CLIENT_LEFT, "client_left", "the connection has closed")
        case RequestError(argument=argument):
            return Refusal(400, "invalid_value", str(error), argument and _FIELD_OF_ARGUMENT.get(argument, argument))
        case QueueFull():
            seconds = min(max(math.ceil(error.retry_after), 1), _LONGEST_RETRY)
            return Refusal(429, "queue_full", str(error), headers={"Retry-After": str(seconds)})
        case Unavailable():
            return Refusal(503, "unavailable", str(error), headers={"Retry-After": "5"})
        case NumericalError():
            logger.error("%s", error)
            return Refusal(500, "numerical_error", str(error), headers={"X-Should-Retry": "false"})
        case TsubuError():
            logger.error("%s", error)  # it may name the server's files, so the client doesn't get it
    return internal_error()


def internal_error() -> Refusal:
    # uvicorn drops a connection on which an exception got through, so the client must not use it again.
    return Refusal(500, "internal_error", "the server failed; its log has the cause", headers={"Connection": "close"})


def file_too_large(field: str) -> Refusal:
    name = field[:_LONGEST_NAME]
    message = f"{name} is past the limit of {MAX_BYTES // 2**20} MiB; scale it down, or use JPEG"
    return Refusal(413, "file_too_large", message, name)


def invalid_fields(faults: Sequence[Mapping[str, Any]], kind: type[ImageRequest]) -> Refusal:
    """Of pydantic's faults."""
    # These come first, as a misnamed field is also a missing one.
    if unknown := [str(fault["loc"][0])[:_LONGEST_NAME] for fault in faults if fault["type"] == "extra_forbidden"]:
        causes = (f"there is no parameter {name!r} ({hints.remedy(name, kind)})" for name in unknown[:_MOST_NAMES])
        return Refusal(400, "unknown_parameter", f"{'; '.join(causes)}; /docs lists the parameters", unknown[0])
    first = faults[0]
    if not first["loc"]:
        return Refusal(400, "invalid_json", 'the body must be a JSON object, such as {"prompt": "a red fox"}')
    param = first["loc"][0]
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    return Refusal(400, code, f"{param}: {first['msg']}", param)


def _malformed(error: RequestValidationError) -> Refusal:
    """FastAPI reads only the body of a generation, and starts each fault's place with "body"."""
    faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]
    if (first := faults[0])["type"] == "json_invalid":
        cause = f"{first['ctx']['error']} at character {first['loc'][0]}"
        return Refusal(400, "invalid_json", f"the body is not valid JSON: {cause}")
    return invalid_fields(faults, ImageRequest)
