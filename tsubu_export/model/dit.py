"""The tsubuDiT network, as the model card describes it."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsubu_export.model import layers


@dataclass(frozen=True)
class DiTSpec:
    width: int
    heads: int
    depth: int  # input blocks; there are as many output blocks
    middle_depth: int
    ffn: int
    adapter_ffn: int
    adapter_depth: int = 2
    text_width: int = 1024
    channels: int = 32

    @property
    def head_size(self) -> int:
        return self.width // self.heads


SMALL = DiTSpec(width=512, heads=8, depth=6, middle_depth=4, ffn=1536, adapter_ffn=1536)
BASE = DiTSpec(width=640, heads=10, depth=8, middle_depth=4, ffn=1920, adapter_ffn=1920)


class AdapterBlock(nn.Module):
    def __init__(self, spec: DiTSpec) -> None:
        super().__init__()
        self.attention_norm = layers.AffineRMSNorm(spec.width)
        self.self_attention = layers.TextAttention(spec.width, spec.heads)
        self.feed_forward_norm = layers.AffineRMSNorm(spec.width)
        self.feed_forward = layers.SwiGLU(spec.width, spec.adapter_ffn)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x + self.self_attention(self.attention_norm(x), valid)
        return x + self.feed_forward(self.feed_forward_norm(x))


class TextConditioner(nn.Module):
    def __init__(self, spec: DiTSpec) -> None:
        super().__init__()
        self.norm = layers.AffineRMSNorm(spec.text_width)
        self.projection = nn.Linear(spec.text_width, spec.width)
        self.blocks = nn.ModuleList(AdapterBlock(spec) for _ in range(spec.adapter_depth))
        self.output_norm = layers.AffineRMSNorm(spec.width)
        self.global_mlp = layers.mlp(spec.width, spec.width)

    def forward(self, hidden: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """The adapted tokens [B, L, d] and the global text vector [B, d]."""
        x = self.projection(self.norm(hidden))
        for block in self.blocks:
            x = block(x, valid)
        x = self.output_norm(x) * valid[..., None]
        last = x[torch.arange(len(x), device=x.device), valid.sum(1) - 1]
        return x, self.global_mlp(last)


class TimeConditioner(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = layers.mlp(256, width)

    def forward(self, timestep: Tensor) -> Tensor:
        angles = 1000 * timestep.float()[:, None] * layers.time_frequencies(timestep.device)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1).to(next(self.parameters()).dtype))


class MicroConditioner(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = layers.mlp(448, width)

    def forward(self, scalars: Tensor) -> Tensor:
        octaves = (1 << torch.arange(32, device=scalars.device)).float()
        angles = math.pi * scalars.float()[..., None] * octaves
        features = torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)
        return self.mlp(features.to(next(self.parameters()).dtype))


class Block(nn.Module):
    def __init__(self, spec: DiTSpec, skip: bool = False) -> None:
        super().__init__()
        if skip:
            self.skip_proj = nn.Linear(2 * spec.width, spec.width)
        self.modulation_offset = nn.Parameter(torch.zeros(9, spec.width))
        self.self_attention = layers.ImageAttention(spec.width, spec.heads)
        self.cross_attention = layers.CrossAttention(spec.width, spec.heads)
        self.feed_forward = layers.SwiGLU(spec.width, spec.ffn)

    def forward(
        self, x: Tensor, modulation: Tensor, angles: Tensor, text: Tensor, valid: Tensor, saved: Tensor | None = None
    ) -> Tensor:
        if saved is not None:
            x = self.skip_proj(torch.cat([x, saved], dim=-1))
        m = (modulation + self.modulation_offset).split(1, dim=1)  # shift, scale and gate of each branch
        x = x + m[2] * self.self_attention(layers.modulate(x, m[0], m[1]), angles)
        x = x + m[5] * self.cross_attention(layers.modulate(x, m[3], m[4]), text, valid)
        return x + m[8] * self.feed_forward(layers.modulate(x, m[6], m[7]))


class DiT(nn.Module):
    def __init__(self, spec: DiTSpec) -> None:
        super().__init__()
        self.spec = spec
        self.patch_embed = nn.Conv2d(spec.channels, spec.width, kernel_size=2, stride=2)
        self.text_conditioner = TextConditioner(spec)
        self.time_conditioner = TimeConditioner(spec.width)
        self.micro_conditioner = MicroConditioner(spec.width)
        self.shared_modulation = nn.Linear(spec.width, 9 * spec.width)
        self.input_blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        self.middle_blocks = nn.ModuleList(Block(spec) for _ in range(spec.middle_depth))
        self.output_blocks = nn.ModuleList(Block(spec, skip=True) for _ in range(spec.depth))
        self.final_modulation = nn.Linear(spec.width, 2 * spec.width)
        self.final_head = nn.Linear(spec.width, 4 * spec.channels)

    def forward(
        self, latent: Tensor, timestep: Tensor, text_hidden: Tensor, text_mask: Tensor, micro_scalars: Tensor
    ) -> Tensor:
        """The Boundary RF residual, with the shape of `latent`."""
        text, global_text = self.text_conditioner(text_hidden, text_mask)
        condition = self.time_conditioner(timestep) + global_text + self.micro_conditioner(micro_scalars)
        return self.denoise(latent, condition, text, text_mask)

    def denoise(self, latent: Tensor, condition: Tensor, text: Tensor, valid: Tensor) -> Tensor:
        """The part of `forward` that depends on the image."""
        batch, channels, height, width = latent.shape
        rows, columns = height // 2, width // 2
        angles = layers.rope_angles(rows, columns, self.spec.head_size, latent.device)
        condition = F.silu(condition)
        shared = (self.shared_modulation(condition).unflatten(-1, (9, -1)), angles, text, valid)

        x = self.patch_embed(latent).flatten(2).transpose(1, 2).contiguous()
        saved = []
        for block in self.input_blocks:
            x = block(x, *shared)
            saved.append(x)
        for block in self.middle_blocks:
            x = block(x, *shared)
        for block in self.output_blocks:
            x = block(x, *shared, saved.pop())

        shift, scale = self.final_modulation(condition)[:, None].chunk(2, dim=-1)
        patches = self.final_head(layers.modulate(x, shift, scale)).reshape(batch, rows, columns, channels, 2, 2)
        return patches.permute(0, 3, 1, 4, 2, 5).reshape(latent.shape)
