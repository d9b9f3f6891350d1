"""The layout of attention heads, and their rotation by position."""

import torch
from torch import Tensor

from tsubu_export.graphs.builder import Value


def split_heads(x: Value, size: int, count: int) -> Value:
    """[B, N, count * size] to [B, count, N, size]."""
    return x.reshape(0, 0, count, size).transpose(0, 2, 1, 3)


def join_heads(x: Value, size: int, count: int) -> Value:
    """[B, count, N, size] to [B, N, count * size]."""
    return x.transpose(0, 2, 1, 3).reshape(0, 0, count * size)


def pairs_to_halves(outputs: Tensor, size: int) -> Tensor:
    """Orders a projection's outputs so that each head has the first of every pair, and then the second.

    Scores don't change when Q and K are permuted alike, and rotating halves is cheaper than rotating pairs.
    """
    return outputs.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


def rotation_tables(angles: Tensor) -> tuple[Tensor, Tensor]:
    """What `rotate` multiplies by. The sine carries the sign of the first half."""
    return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


def rotate(x: Value, cos: Value, sin: Value, size: int) -> Value:
    """Half-split RoPE over the last axis."""
    first, second = x.split([size // 2] * 2)
    return x * cos + x.graph.concat([second, first], -1) * sin
