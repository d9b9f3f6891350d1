"""The GPU, through the CUDA driver."""

from dataclasses import dataclass
from typing import Any

from tsubu_runtime import libraries
from tsubu_runtime.errors import BackendError


@dataclass(frozen=True)
class Card:
    name: str
    arch: str
    cuda: tuple[int, int]
    """The newest CUDA that its driver runs."""


def cuda(function: str, *arguments: Any) -> Any:
    """Calls the driver, and gives the function's result if it has one."""
    status, *results = getattr(libraries.cuda_driver(), function)(*arguments)
    if int(status):
        raise BackendError(f"{function} failed with {status.name}; `tsubu-export doctor` checks the GPU")
    return results[0] if results else None


def find_card() -> Card:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""
    try:
        cuda("cuInit", 0)
    except RuntimeError:  # cuda-bindings found no driver library
        raise BackendError("there is no NVIDIA driver; install it, or use a CPU back end") from None
    device, attribute = cuda("cuDeviceGet", 0), libraries.cuda_driver().CUdevice_attribute
    major = cuda("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = cuda("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name, version = cuda("cuDeviceGetName", 256, device).split(b"\0")[0].decode(), cuda("cuDriverGetVersion")
    return Card(name, f"sm{major}{minor}", (version // 1000, version % 1000 // 10))
