"""Faster FP32 matrix products for the reference's large models."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tsubu_export.model.dit import DiTSpec

_LEAST_WIDTH, _LEAST_TOKENS = 256, 64
"""Rough bounds, which spare small products the way to oneDNN's layout and back."""


class OneDnnProducts(TorchFunctionMode):
    """Gives FP32 linear layers to oneDNN. PyTorch gives them to MKL, which uses no AVX-512 on AMD's processors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if bias is not None and not (bias.shape == weight.shape[:1] and bias.is_contiguous()):  # oneDNN ignores its strides
        return False
    in_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return in_fp32 and weight.ndim == 2 and x.shape[:-1].numel() >= _LEAST_TOKENS


def fast_products(spec: DiTSpec) -> AbstractContextManager[object]:
    """For this thread. The results differ only by the order of their sums."""
    processor = torch.cpu.get_capabilities()
    gains = torch.backends.mkldnn.is_available() and processor.get("avx512_f") and "AMD" in processor["cpu_name"]
    return OneDnnProducts() if gains and spec.width >= _LEAST_WIDTH else nullcontext()
