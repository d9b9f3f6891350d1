"""The decoder stage: the sampler's final state to RGB, through the VAE."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from tsubu_export.errors import ReleaseError
from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import FLOAT, Dialect, Graph, Value


def decoder_graph(vae: Any, mean: Tensor, std: Tensor, dialect: Dialect) -> Graph:
    """`vae` is Diffusers' `AutoencoderKL`. The pixels are not clamped: a clamp would hide NaN from the host."""
    config, decoder = vae.config, vae.decoder
    if config.act_fn not in ("silu", "swish") or set(config.up_block_types) - _UP_BLOCKS:
        raise ReleaseError(
            f"the VAE uses {config.act_fn} and {', '.join(sorted(set(config.up_block_types)))}; "
            f"tsubu exports silu with {' and '.join(sorted(_UP_BLOCKS))}. Check --vae"
        )
    graph, channels = Graph("decoder", dialect), config.latent_channels
    patches = graph.input("patches", ["images", "grid_height", "grid_width", 4 * channels])
    patches = patches * std.repeat_interleave(4) + mean.repeat_interleave(4)
    x = patches.transpose(0, 3, 1, 2).op("DepthToSpace", blocksize=2, mode="CRD").autocast()
    if vae.post_quant_conv is not None:
        x = _convolve(x, vae.post_quant_conv)
    x = _convolve(x, decoder.conv_in)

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
            x = _upsample(x, upsampler.conv)

    x = _convolve(layers.silu(_group_norm(x, decoder.conv_norm_out)), decoder.conv_out)
    graph.output("pixels", ["images", "height", "width", 3], x.transpose(0, 2, 3, 1).float() * 0.5 + 0.5)
    return graph


_UP_BLOCKS = {"UpDecoderBlock2D", "AttnUpDecoderBlock2D"}


def _convolve(x: Value, layer: nn.Conv2d) -> Value:
    graph = x.graph
    weight, bias = graph.weight(layer.weight), graph.constant(layer.bias, graph.dtype)
    return x.autocast().op("Conv", weight, bias, pads=[*layer.padding] * 2)


def _upsample(x: Value, layer: nn.Conv2d) -> Value:
    """Nearest upsampling and a 3x3 convolution, as one 4x4 transposed convolution with 2.25 times fewer products."""
    taps = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    kernel = torch.einsum("ay,bx,oiyx->ioab", taps, taps, layer.weight)
    graph = x.graph
    if not graph.dialect.processor:
        # Neither GPU library has a transposed convolution in BF16. Each of its four phases is a 2x2 convolution.
        phases = kernel.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
        biases = graph.constant(cast(Tensor, layer.bias).repeat(4), graph.dtype)
        y = x.op("Conv", graph.weight(phases), biases, pads=[1] * 4)
        return y.float().op("DepthToSpace", blocksize=2).op("Slice", [1, 1], [-1, -1], [2, 3]).autocast()
    weight, bias = graph.weight(kernel), graph.constant(layer.bias, graph.dtype)
    return x.op("ConvTranspose", weight, bias, strides=[2, 2], pads=[1] * 4)


def _group_norm(x: Value, layer: nn.GroupNorm) -> Value:
    graph, groups = x.graph, layer.num_groups
    if graph.dialect.processor:
        return _group_norm_by_reductions(x.float(), layer)
    # One channel for each group, since versions of the operator disagree on the scale's length otherwise.
    # InstanceNormalization would do as well, but ONNX Runtime has no CUDA kernel for it at this opset.
    one, zero = graph.constant([1] * groups, FLOAT), graph.constant([0] * groups, FLOAT)
    normed = x.float().reshape(0, groups, -1).op("GroupNormalization", one, zero, num_groups=groups, epsilon=layer.eps)
    return normed.op("Reshape", x.op("Shape")) * layer.weight[:, None, None] + layer.bias[:, None, None]


def _group_norm_by_reductions(x: Value, layer: nn.GroupNorm) -> Value:
    """Every tensor stays [B, C, H, W], so each keeps the layout of the convolutions around it."""
    graph, size = x.graph, layer.num_channels // layer.num_groups
    average = graph.constant(
        torch.block_diag(*[torch.full((size, size), 1 / size)] * layer.num_groups)[..., None, None], FLOAT
    )

    def group_mean(rows: Value) -> Value:
        # Rows first: one running sum over a whole flat picture would lose several digits.
        return rows.op("ReduceMean", [2]).op("Conv", average)

    lengths = x.op("ReduceL2", [3])
    mean, square = group_mean(x.op("ReduceMean", [3])), group_mean(lengths * lengths / x.size(3).float())
    spread = ((square - mean * mean).op("Relu") + layer.eps).op("Sqrt")
    scale = spread.op("Reciprocal") * layer.weight[:, None, None]
    return x * scale + (mean * scale * -1 + layer.bias[:, None, None])


def _residual(x: Value, block: Any) -> Value:
    y = _convolve(layers.silu(_group_norm(x, block.norm1)), block.conv1)
    y = _convolve(layers.silu(_group_norm(y, block.norm2)), block.conv2)
    return y + (x if block.conv_shortcut is None else _convolve(x, block.conv_shortcut))


def _attend(x: Value, layer: Any) -> Value:
    channels, count = layer.to_q.in_features, layer.heads
    size = channels // count
    tokens = _group_norm(x, layer.group_norm).autocast().reshape(0, channels, -1).transpose(0, 2, 1)
    q, k, v = (layers.heads(layers.linear(tokens, part), size, count) for part in (layer.to_q, layer.to_k, layer.to_v))
    mixed = layers.linear(layers.attention(q, k, v, size, count), layer.to_out[0])
    return x + mixed.transpose(0, 2, 1).op("Reshape", x.op("Shape"))
