"""The decoder stage: the sampler's final state to RGB, through the VAE."""

from typing import Any

from torch import Tensor, nn

from tsubu_export.errors import ReleaseError
from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import Graph, Value
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.heads import split_heads
from tsubu_export.graphs.products import convolve
from tsubu_export.graphs.spellings import spelling

_UP_BLOCKS = {"UpDecoderBlock2D", "AttnUpDecoderBlock2D"}


def decoder_graph(vae: Any, mean: Tensor, std: Tensor, dialect: Dialect) -> Graph:
    """`vae` is Diffusers' `AutoencoderKL`. The pixels are not clamped: a clamp would hide NaN from the host."""
    config, decoder = vae.config, vae.decoder
    if config.act_fn not in ("silu", "swish") or set(config.up_block_types) - _UP_BLOCKS:
        raise ReleaseError(
            f"the VAE uses {config.act_fn} and {', '.join(sorted(set(config.up_block_types)))}; "
            f"tsubu exports silu with {' and '.join(sorted(_UP_BLOCKS))}. Check --vae"
        )
    graph, channels = Graph("decoder", dialect, vae), config.latent_channels
    patches = graph.input("patches", ["images", "grid_height", "grid_width", 4 * channels])
    patches = patches * graph.tensor("latents_std.by_patch", std.repeat_interleave(4))
    patches = patches + graph.tensor("latents_mean.by_patch", mean.repeat_interleave(4))
    x = patches.transpose(0, 3, 1, 2).op("DepthToSpace", blocksize=2, mode="CRD").autocast()  # [B, 32, H/16, W/16]
    if vae.post_quant_conv is not None:
        x = convolve(x, vae.post_quant_conv)
    x = convolve(x, decoder.conv_in)  # [B, C, h, w]

    middle = decoder.mid_block
    x = _residual(x, middle.resnets[0])
    for attention, resnet in zip(middle.attentions, middle.resnets[1:], strict=True):
        x = _residual(x if attention is None else _attend(x, attention), resnet)
    for block in decoder.up_blocks:
        for index, resnet in enumerate(block.resnets):
            x = _residual(x, resnet)
            if hasattr(block, "attentions"):
                x = _attend(x, block.attentions[index])
        for upsampler in block.upsamplers or []:
            x = spelling(graph).upsample(x, upsampler.conv)  # [B, C, 2h, 2w]

    x = convolve(_group_norm(x, decoder.conv_norm_out).silu(), decoder.conv_out)  # [B, 3, H, W]
    graph.output("pixels", ["images", "height", "width", 3], x.transpose(0, 2, 3, 1).float() * 0.5 + 0.5)
    return graph


def _group_norm(x: Value, layer: nn.GroupNorm) -> Value:
    return spelling(x.graph).group_norm(x, layer)


def _residual(x: Value, block: Any) -> Value:
    y = convolve(_group_norm(x, block.norm1).silu(), block.conv1)
    y = convolve(_group_norm(y, block.norm2).silu(), block.conv2)
    return y + (x if block.conv_shortcut is None else convolve(x, block.conv_shortcut))


def _attend(x: Value, layer: Any) -> Value:
    channels, count = layer.to_q.in_features, layer.heads
    size = channels // count
    tokens = _group_norm(x, layer.group_norm).autocast().reshape(0, channels, -1).transpose(0, 2, 1)  # [B, h * w, C]
    q, k, v = (split_heads(layers.linear(tokens, part), size, count) for part in (layer.to_q, layer.to_k, layer.to_v))
    mixed = layers.linear(layers.attention(q, k, v, size, count), layer.to_out[0])
    return x + mixed.transpose(0, 2, 1).op("Reshape", x.op("Shape"))
