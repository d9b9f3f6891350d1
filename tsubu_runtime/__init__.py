"""Runs tsubuDiT bundles, without PyTorch."""

import importlib
from typing import TYPE_CHECKING

from tsubu_runtime.errors import (
    BackendError,
    BundleError,
    Cancelled,
    NumericalError,
    OutOfMemory,
    RequestError,
    TsubuError,
)
from tsubu_runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from tsubu_runtime.pipeline import Output, Pipeline
    from tsubu_runtime.request.jobs import Job
    from tsubu_runtime.sampling.previews import Preview
else:  # on first use, so that a command can take charge of Ctrl-C before the slow imports
    _MODULES = {"Job": "request.jobs", "Output": "pipeline", "Pipeline": "pipeline", "Preview": "sampling.previews"}

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__all__ = [
    "BackendError",
    "BundleError",
    "Cancelled",
    "Job",
    "NumericalError",
    "OutOfMemory",
    "Output",
    "Pipeline",
    "Preview",
    "RequestError",
    "TsubuError",
]
