"""Every failure in OpenAI's shape. Its client retries 408, 409, 429 and 5xx, so bad input never gets those."""

import json
import logging
import math
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tsubu_runtime.batching import QueueFull, Unavailable
from tsubu_runtime.errors import NumericalError, RequestError, TsubuError
from tsubu_runtime.serve import hints

logger = logging.getLogger("tsubu")

_LONGEST_RETRY = 60  # OpenAI's clients don't honour a much longer one
_LONGEST_NAME, _MOST_NAMES = 64, 10  # of the unknown fields that a message quotes
_FIELD_OF_ARGUMENT = {"num_images_per_prompt": "n", "width": "size", "height": "size"}


class Refusal(HTTPException):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    def response(self) -> Response:
        status = self.status_code
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        # `json.dumps` escapes to ASCII, so it can also quote a name that is not valid Unicode.
        return Response(json.dumps({"error": error}), status, self.headers, "application/json")


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return _refusal(error).response()

    for kind in (HTTPException, RequestValidationError, TsubuError):
        app.add_exception_handler(kind, handle)


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            message = f"{error.detail}; /docs describes the API"
            return Refusal(error.status_code, "invalid_request", message, headers=error.headers)
        case RequestValidationError():
            return _malformed(error)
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


def _malformed(error: RequestValidationError) -> Refusal:
    faults = error.errors()
    # These come first, as a misnamed field is also a missing one.
    if unknown := [str(fault["loc"][1])[:_LONGEST_NAME] for fault in faults if fault["type"] == "extra_forbidden"]:
        causes = (f"there is no parameter {name!r} ({hints.remedy(name)})" for name in unknown[:_MOST_NAMES])
        return Refusal(400, "unknown_parameter", f"{'; '.join(causes)}; /docs lists the parameters", unknown[0])
    first = faults[0]
    if first["type"] == "json_invalid":
        cause = f"{first['ctx']['error']} at character {first['loc'][1]}"
        return Refusal(400, "invalid_json", f"the body is not valid JSON: {cause}")
    if len(first["loc"]) < 2:
        return Refusal(400, "invalid_json", 'the body must be a JSON object, such as {"prompt": "a red fox"}')
    param = first["loc"][1]
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    return Refusal(400, code, f"{param}: {first['msg']}", param)
