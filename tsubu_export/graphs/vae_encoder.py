"""The optional stage that edits need: RGB to the sampler's state, through the VAE."""

from typing import Any

import torch
from torch import Tensor

from tsubu_export.graphs import vae as blocks
from tsubu_export.graphs.builder import Graph
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.products import Product, convolve


def vae_encoder_graph(vae: Any, mean: Tensor, std: Tensor, dialect: Dialect) -> Graph:
    """`vae` is Diffusers' `AutoencoderKL`. It takes one picture in [0, 1], and gives the mean of its posterior."""
    config, encoder = vae.config, vae.encoder
    blocks.require_known(config.act_fn, config.down_block_types, ("AttnDownEncoderBlock2D", "DownEncoderBlock2D"))
    graph, channels = Graph("vae_encoder", dialect, vae), config.latent_channels
    pixels = graph.input("pixels", [1, "height", "width", 3])
    x = convolve((pixels * 2 - 1).transpose(0, 3, 1, 2), encoder.conv_in)  # [1, C, H, W]

    for block in encoder.down_blocks:
        x = blocks.level(x, block)
        for downsampler in block.downsamplers or []:  # Diffusers pads only below and on the right
            x = Product.of(graph, downsampler.conv).convolve(x, strides=[2, 2], pads=[0, 0, 1, 1])  # [1, C, h/2, w/2]
    x = blocks.middle(x, encoder.mid_block)

    x = convolve(blocks.group_norm(x, encoder.conv_norm_out).silu(), encoder.conv_out)
    if vae.quant_conv is not None:
        x = convolve(x, vae.quant_conv)  # [1, 64, H/16, W/16]: the mean, then the log variance

    # SpaceToDepth orders a patch's values by position, then channel; the state has them the other way round.
    means_by_channel = torch.arange(8 * channels).view(4, -1)[:, :channels].T.flatten().tolist()
    patches = x.float().op("SpaceToDepth", blocksize=2).op("Gather", means_by_channel, axis=1).transpose(0, 2, 3, 1)
    patches = patches - graph.tensor("latents_mean.by_patch", mean.repeat_interleave(4))
    patches = patches / graph.tensor("latents_std.by_patch", std.repeat_interleave(4))
    graph.output("patches", [1, "grid_height", "grid_width", 4 * channels], patches)
    return graph
