"""Runs tsubuDiT bundles, without PyTorch."""

from tsubu_runtime.errors import (
    BackendError,
    BundleError,
    Cancelled,
    NumericalError,
    OutOfMemory,
    RequestError,
    TsubuError,
)
from tsubu_runtime.jobs import Job
from tsubu_runtime.pipeline import Output, Pipeline

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BundleError",
    "Cancelled",
    "Job",
    "NumericalError",
    "OutOfMemory",
    "Output",
    "Pipeline",
    "RequestError",
    "TsubuError",
]
