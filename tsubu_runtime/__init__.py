"""Runs tsubuDiT bundles, without PyTorch."""

from tsubu_runtime.errors import BackendError, BundleError, Cancelled, NumericalError, RequestError, TsubuError
from tsubu_runtime.jobs import Job
from tsubu_runtime.pipeline import Output, Pipeline

__all__ = [
    "BackendError",
    "BundleError",
    "Cancelled",
    "Job",
    "NumericalError",
    "Output",
    "Pipeline",
    "RequestError",
    "TsubuError",
]
