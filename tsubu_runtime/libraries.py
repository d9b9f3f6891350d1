"""Imports of the inference libraries, with their telemetry off. Nothing else imports them directly."""

import importlib
import os
import sys
import threading
from typing import Any

from tsubu_runtime.errors import BackendError

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(f"{module} can't be imported ({error}); install tsubu's `{extra}` extra") from error


def onnxruntime(extra: str = "cpu") -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library loads
    module = require("onnxruntime", extra)
    module.disable_telemetry_events()  # for a program that imported it before us
    return module


def openvino() -> Any:
    # `import openvino` pulls in its model converter, which reports the import to its maker. The package
    # carries on without the converter, so it is hidden for that moment and stays importable afterwards.
    with _importing:
        if "openvino" in sys.modules:
            return sys.modules["openvino"]
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            return require("openvino", "cpu")
        finally:
            del sys.modules[_CONVERTER]


def cuda_driver() -> Any:
    return require("cuda.bindings.driver", "gpu")
