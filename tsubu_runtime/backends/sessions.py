"""ONNX Runtime sessions, for the `cpu` and `cuda` back ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tsubu_runtime import libraries
from tsubu_runtime.backends import Arrays
from tsubu_runtime.errors import BackendError


def session_options() -> Any:
    options = libraries.onnxruntime().SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    # Each stage has its own threads, which would otherwise spin while the next stage needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(path: Path, options: Any, providers: Sequence[Any]) -> Any:
    try:
        return libraries.onnxruntime().InferenceSession(str(path), options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise BackendError(
            f"ONNX Runtime can't load {path}: {error}. `tsubu-export doctor` checks the install"
        ) from error


def run_session(session: Any, inputs: Arrays, options: Any = None) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs, options), strict=True))
