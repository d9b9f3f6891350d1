"""The layers that the DiT and its text adapter are made of."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6


def rms_norm(x: Tensor) -> Tensor:
    fp32 = x.float()
    return (fp32 * torch.rsqrt(fp32.square().mean(-1, keepdim=True) + EPSILON)).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return rms_norm(x) * (1 + scale) + shift


def time_frequencies(device: torch.device | None = None) -> Tensor:
    return torch.exp(-math.log(10000) * torch.arange(128, device=device) / 128)


def rope_frequencies(head_size: int, device: torch.device | None = None) -> Tensor:
    """One frequency for each rotating pair of one axis."""
    axis = head_size // 2
    return 1.0 / 10000 ** (torch.arange(0, axis, 2, device=device) / axis)


def rope_angles(rows: int, columns: int, head_size: int, device: torch.device | None = None) -> Tensor:
    """[rows * columns, head_size / 2]: the pairs of the x half, then those of the y half."""
    y, x = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
    frequencies = rope_frequencies(head_size, device)
    return torch.cat([x.reshape(-1, 1) * frequencies, y.reshape(-1, 1) * frequencies], dim=-1)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """[B, N, parts * width] to `parts` tensors of [B, heads, N, head size]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)


def attend(q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None = None) -> Tensor:
    mask = None if valid is None else valid[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def mlp(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))


class AffineRMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (rms_norm(x) * self.weight).to(x.dtype)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.input = nn.Linear(width, 2 * hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.input(x).chunk(2, dim=-1)
        return self.output(F.silu(gate) * value)


class TextAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = AffineRMSNorm(width // heads)
        self.k_norm = AffineRMSNorm(width // heads)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        q, k, v = split_heads(self.qkv(x), 3, self.heads)
        return self.output(attend(self.q_norm(q), self.k_norm(k), v, valid))


class ImageAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = split_heads(self.qkv(x), 3, self.heads)
        return self.output(attend(rotate(rms_norm(q), angles), rotate(rms_norm(k), angles), v))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, text: Tensor, valid: Tensor) -> Tensor:
        (q,) = split_heads(self.query(x), 1, self.heads)
        k, v = split_heads(self.key_value(text), 2, self.heads)
        return self.output(attend(rms_norm(q), rms_norm(k), v, valid))
