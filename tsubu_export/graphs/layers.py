"""Layers that the stage graphs share. Products run at the graph's precision; norms and rotations in FP32."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tsubu_export.graphs.builder import FLOAT, Value
from tsubu_export.model.layers import SwiGLU

EPSILON = 1e-6
MASKED = -30000.0
"""Added to a masked attention score. Its exponential is exactly zero, and the sum stays finite in FP16."""


def affine(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    y = x.autocast() @ x.graph.weight(weight.T)
    return y if bias is None else y + bias


def linear(x: Value, layer: nn.Linear) -> Value:
    return affine(x, layer.weight, layer.bias)


def linears(x: Value, layer: nn.Linear, parts: int) -> list[Value]:
    """A fused projection as separate products, which spares a copy of its result."""
    x = x.autocast()
    return [affine(x, *pair) for pair in zip(layer.weight.chunk(parts), layer.bias.chunk(parts), strict=True)]


def silu(x: Value) -> Value:
    return x * x.op("Sigmoid")


def mlp(x: Value, layers: nn.Sequential) -> Value:
    first, _, second = cast(Sequence[nn.Linear], layers)
    return linear(silu(linear(x, first)), second).float()


def swiglu(x: Value, layer: SwiGLU) -> Value:
    gate, value = linears(x, layer.input, 2)
    return linear(silu(gate) * value, layer.output)


def rms_norm(x: Value, scale: Tensor | int, epsilon: float = EPSILON) -> Value:
    """Over the last axis. `scale` is the affine weight, or the size of that axis where there is none."""
    x = x.float()
    weight = torch.ones(scale) if isinstance(scale, int) else scale
    if x.graph.dialect.fused:
        return x.op("RMSNormalization", x.graph.constant(weight, FLOAT), axis=-1, epsilon=epsilon)
    spread = (x.op("Pow", x.graph.constant(2, FLOAT)).op("ReduceMean", [-1]) + epsilon).op("Sqrt")
    return x * (x.graph.constant(1, FLOAT) / spread) * weight


def heads(x: Value, size: int, count: int) -> Value:
    """[B, N, count * size] to [B, count, N, size]."""
    return x.reshape(0, 0, count, size).transpose(0, 2, 1, 3)


def frequencies(count: int) -> Tensor:
    """10000 ** (-i / count), for RoPE and for time. The reference has its own, so that each can judge the other."""
    return (10000.0 ** -(torch.arange(count, dtype=torch.float64) / count)).float()


def rotation_tables(angles: Tensor) -> tuple[Tensor, Tensor]:
    """What `rotate` multiplies by. The sine carries the sign of the first half."""
    return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


def rotate(x: Value, cos: Value, sin: Value, size: int) -> Value:
    """Half-split RoPE over the last axis."""
    first, second = x.split([size // 2] * 2)
    return x * cos + x.graph.concat([second, first], -1) * sin


def attention(q: Value, k: Value, v: Value, size: int, count: int, bias: Value | None = None) -> Value:
    """[B, count, N, size] to [B, N, count * size]. `bias` broadcasts against the scores."""
    q, k, v = q.autocast(), k.autocast(), v.autocast()
    if q.graph.dialect.fused and bias is None:
        mixed = q.op("Attention", k, v)
    else:
        scores = (q @ k.transpose(0, 1, 3, 2)) * size**-0.5
        mixed = (scores if bias is None else scores + bias.autocast()).op("Softmax", axis=-1) @ v
    return mixed.transpose(0, 2, 1, 3).reshape(0, 0, count * size)
