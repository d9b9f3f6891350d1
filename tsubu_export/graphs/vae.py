"""The blocks that the two halves of Diffusers' `AutoencoderKL` share. All take and give [B, C, h, w]."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tsubu_export.errors import ReleaseError
from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import Value
from tsubu_export.graphs.heads import split_heads
from tsubu_export.graphs.products import convolve
from tsubu_export.graphs.spellings import spelling


def require_known(activation: str, blocks: Sequence[str], known: Sequence[str]) -> None:
    if activation not in ("silu", "swish") or set(blocks) - set(known):
        raise ReleaseError(
            f"the VAE uses {activation} and {', '.join(sorted(set(blocks)))}; "
            f"tsubu exports silu with {' and '.join(known)}. Check --vae"
        )


def middle(x: Value, block: Any) -> Value:
    x = _residual(x, block.resnets[0])
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        x = _residual(x if attention is None else _attend(x, attention), resnet)
    return x


def level(x: Value, block: Any) -> Value:
    """An up or a down block, before it changes the size."""
    for index, resnet in enumerate(block.resnets):
        x = _residual(x, resnet)
        if hasattr(block, "attentions"):
            x = _attend(x, block.attentions[index])
    return x


def group_norm(x: Value, layer: nn.GroupNorm) -> Value:
    return spelling(x.graph).group_norm(x, layer)


def _residual(x: Value, block: Any) -> Value:
    y = convolve(group_norm(x, block.norm1).silu(), block.conv1)
    y = convolve(group_norm(y, block.norm2).silu(), block.conv2)
    return y + (x if block.conv_shortcut is None else convolve(x, block.conv_shortcut))


def _attend(x: Value, layer: Any) -> Value:
    channels, count = layer.to_q.in_features, layer.heads
    size = channels // count
    tokens = group_norm(x, layer.group_norm).autocast().reshape(0, channels, -1).transpose(0, 2, 1)  # [B, h * w, C]
    q, k, v = (split_heads(layers.linear(tokens, part), size, count) for part in (layer.to_q, layer.to_k, layer.to_v))
    mixed = layers.linear(layers.attention(q, k, v, size, count), layer.to_out[0])
    return x + mixed.transpose(0, 2, 1).op("Reshape", x.op("Shape"))
