"""Layers that the stage graphs share. Products run at the graph's precision; norms and rotations in FP32."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tsubu_export.graphs.builder import Value
from tsubu_export.graphs.heads import join_heads
from tsubu_export.graphs.products import Product
from tsubu_export.graphs.spellings import spelling
from tsubu_export.graphs.spellings.standard import EPSILON
from tsubu_export.model.layers import SwiGLU

MASKED = -30000.0
"""Added to a masked attention score. Its exponential is exactly zero, and the sum stays finite in FP16."""


def linear(x: Value, layer: nn.Linear) -> Value:
    return Product.of(x.graph, layer).matmul(x)


def linears(x: Value, layer: nn.Linear, *names: str) -> list[Value]:
    """A fused projection's parts."""
    x = x.autocast()
    return [part.matmul(x) for part in Product.of(x.graph, layer).cut(*names)]


def softplus(x: Value) -> Value:
    return spelling(x.graph).softplus(x)


def mlp(x: Value, layers: nn.Sequential) -> Value:
    first, _, second = cast(Sequence[nn.Linear], layers)
    return linear(linear(x, first).silu(), second).float()


def swiglu(x: Value, layer: SwiGLU) -> Value:
    gate, value = linears(x, layer.input, "gate", "value")
    return linear(gate.silu() * value, layer.output)


def rms_norm(x: Value, scale: Value | int, epsilon: float = EPSILON) -> Value:
    """Over the last axis. `scale` is the affine weight, or the size of that axis where there is none."""
    return spelling(x.graph).rms_norm(x, scale, epsilon)


def attention(q: Value, k: Value, v: Value, size: int, count: int, bias: Value | None = None) -> Value:
    """[B, count, N, size] to [B, N, count * size]. `bias` broadcasts against the scores."""
    return join_heads(spelling(q.graph).attention(q, k, v, size, bias), size, count)


def frequencies(count: int) -> Tensor:
    """10000 ** (-i / count), for RoPE and for time. The reference has its own, so that each can judge the other."""
    return (10000.0 ** -(torch.arange(count, dtype=torch.float64) / count)).float()
