"""The card's five-input DiT as one graph, for people with a sampling loop of their own."""

import math

import torch

from tsubu_export.graphs import dit as pieces
from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import BOOL, FLOAT, Graph, Shape, Value
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.spellings.standard import Text
from tsubu_export.model.dit import DiT
from tsubu_runtime.bundle.manifest import Precision


def dit_graph(dit: DiT, precision: Precision) -> Graph:
    graph, spec, stack = Graph("dit", Dialect(precision), dit), dit.spec, pieces.blocks(dit)
    shape: Shape = ["batch", spec.channels, "latent_height", "latent_width"]
    latent = graph.input("latent", shape)
    timestep = graph.input("timestep", ["batch"])
    hidden = graph.input("text_hidden", ["batch", "tokens", spec.text_width])
    valid = graph.input("text_mask", ["batch", "tokens"], BOOL).float()
    scalars = graph.input("micro_scalars", ["batch", 7])

    text, global_text = pieces.adapt_text(dit, hidden, valid)
    bias = pieces.padding_bias(valid)
    texts = [Text(key, value, bias) for key, value in pieces.keys_and_values(dit, text)]
    micro = layers.mlp(size_features(scalars), dit.micro_conditioner.mlp)
    condition = pieces.embed_time(dit, timestep) + global_text + micro  # [B, d]

    # SpaceToDepth orders a patch's values by position, then channel; the model has them the other way round.
    by_channel = torch.arange(4 * spec.channels).view(4, -1).T.flatten().tolist()
    grid = latent.op("SpaceToDepth", blocksize=2).op("Gather", by_channel, axis=1)  # [B, 128, H/32, W/32]
    x = pieces.embed_patches(dit, grid.reshape(0, 4 * spec.channels, -1).transpose(0, 2, 1))
    cos, sin = _rotation_tables(grid, spec.head_size)
    residual = pieces.transform(
        dit, x, condition, cos, sin, lambda index, y: pieces.read_text(dit, stack[index], y, texts[index])
    )
    residual = residual.transpose(0, 2, 1).op("Reshape", grid.op("Shape"))
    graph.output("residual", shape, residual.op("DepthToSpace", blocksize=2, mode="CRD"))
    return graph


def _rotation_tables(grid: Value, head_size: int) -> tuple[Value, Value]:
    graph, columns = grid.graph, grid.size(3)
    index = graph.op("Range", 0, (grid.size(2) * columns).op("Squeeze"), 1).unsqueeze(1)
    row = index / columns
    frequencies = graph.tensor("rope.frequencies", layers.frequencies(head_size // 4))
    angles = graph.concat([axis.float() * frequencies for axis in (index - row * columns, row)], -1)
    cos, sin = angles.op("Cos"), angles.op("Sin")
    return graph.concat([cos, cos], -1), graph.concat([sin * -1, sin], -1)


def size_features(scalars: Value) -> Value:
    """sin and cos of float32(pi) * s * 2^j, right up to j = 31 even where the engine's sine is not.

    Whole turns are taken off first. Both the angle and 2^j / 2 pi are cut into pieces of at most 12 bits,
    so that each product, and its fractional part, is exact in FP32.
    """
    graph = scalars.graph
    # The card rounds this product to FP32. An engine would skip that rounding if it fused the product with the
    # subtraction below, so a Min that changes no value stands between them.
    rest = (scalars * math.pi).op("Min", graph.constant(1e4, FLOAT)).unsqueeze(2, 3)  # [B, 7, 1, 1]
    factors = torch.exp2(torch.arange(32, dtype=torch.float64)) / (2 * math.pi)
    mantissa, exponent = torch.frexp(factors)
    tops = torch.stack([torch.floor(mantissa * 2.0**bits) / 2.0**bits for bits in range(0, 61, 12)], -1)
    factor_pieces = graph.tensor("octaves.in_turns", torch.ldexp(tops.diff(), exponent[:, None]))  # [32, 5]
    products = []
    for bits in (8, 20, 32, 44):
        piece = (rest * 2.0**bits).op("Round") * 2.0**-bits
        rest = rest - piece
        products.append(piece * factor_pieces)
    turns = graph.concat(products, -1)  # [B, 7, 32, 20]
    turns = (turns - turns.op("Round")).op("ReduceSum", [-1], keepdims=0)
    angles = (turns - turns.op("Round")) * (2 * math.pi)
    return graph.concat([angles.op("Sin"), angles.op("Cos")], -1).reshape(0, 448)
