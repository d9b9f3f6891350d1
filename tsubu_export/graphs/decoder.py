"""The decoder stage: the sampler's final state to RGB, through the VAE."""

from typing import Any

from torch import Tensor

from tsubu_export.graphs import vae as blocks
from tsubu_export.graphs.builder import Graph
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.products import convolve
from tsubu_export.graphs.spellings import spelling


def decoder_graph(vae: Any, mean: Tensor, std: Tensor, dialect: Dialect) -> Graph:
    """`vae` is Diffusers' `AutoencoderKL`. The pixels are not clamped: a clamp would hide NaN from the host."""
    config, decoder = vae.config, vae.decoder
    blocks.require_known(config.act_fn, config.up_block_types, ("AttnUpDecoderBlock2D", "UpDecoderBlock2D"))
    graph, channels = Graph("decoder", dialect, vae), config.latent_channels
    patches = graph.input("patches", ["images", "grid_height", "grid_width", 4 * channels])
    patches = patches * graph.tensor("latents_std.by_patch", std.repeat_interleave(4))
    patches = patches + graph.tensor("latents_mean.by_patch", mean.repeat_interleave(4))
    x = patches.transpose(0, 3, 1, 2).op("DepthToSpace", blocksize=2, mode="CRD").autocast()  # [B, 32, H/16, W/16]
    if vae.post_quant_conv is not None:
        x = convolve(x, vae.post_quant_conv)
    x = convolve(x, decoder.conv_in)  # [B, C, h, w]

    x = blocks.middle(x, decoder.mid_block)
    for block in decoder.up_blocks:
        x = blocks.level(x, block)
        for upsampler in block.upsamplers or []:
            x = spelling(graph).upsample(x, upsampler.conv)  # [B, C, 2h, 2w]

    x = convolve(blocks.group_norm(x, decoder.conv_norm_out).silu(), decoder.conv_out)  # [B, 3, H, W]
    graph.output("pixels", ["images", "height", "width", 3], x.transpose(0, 2, 3, 1).float() * 0.5 + 0.5)
    return graph
