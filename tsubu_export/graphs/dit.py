"""The DiT as graph pieces, from which the conditioner, the step and the five-input graph are put together."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import nn

from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import Value
from tsubu_export.graphs.heads import split_heads
from tsubu_export.graphs.products import Product
from tsubu_export.graphs.spellings import spelling
from tsubu_export.graphs.spellings.standard import Rope, Text
from tsubu_export.model.dit import AdapterBlock, Block, DiT
from tsubu_export.model.layers import AffineRMSNorm

type CrossAttend = Callable[[int, Value], Value]
"""(block index, modulated image tokens) to that block's cross-attention output."""


def blocks(dit: DiT) -> list[Block]:
    return cast(list[Block], [*dit.input_blocks, *dit.middle_blocks, *dit.output_blocks])


def through_blocks(
    dit: DiT,
    x: Value,
    apply: Callable[[int, Block, Value], Value],
    join: Callable[[Value, Value, nn.Linear], Value],
    keep: Callable[[Value], Value] = lambda x: x,
) -> Value:
    """Each input block's result is kept, and joined to the stream before its mirror among the output blocks."""
    stack, saved = blocks(dit), list[Value]()
    for index, block in enumerate(stack):
        if index >= len(stack) - dit.spec.depth:
            x = join(x, saved.pop(), block.skip_proj)
        x = apply(index, block, x)
        if index < dit.spec.depth:
            saved.append(keep(x))
    return x


def padding_bias(valid: Value) -> Value:
    """[B, L] of ones and zeros to an attention bias [B, 1, 1, L]."""
    return ((valid - 1) * -layers.MASKED).unsqueeze(1, 2)


def adapt_text(dit: DiT, hidden: Value, valid: Value) -> tuple[Value, Value]:
    """The adapted tokens [B, L, d] and the global text vector [B, d]."""
    adapter, size, count = dit.text_conditioner, dit.spec.head_size, dit.spec.heads
    bias = padding_bias(valid)
    x = layers.linear(_norm(hidden, adapter.norm), adapter.projection).float()  # [B, L, d]
    for block in cast(Sequence[AdapterBlock], adapter.blocks):
        layer = block.self_attention
        projected = layers.linears(_norm(x, block.attention_norm), layer.qkv, "q", "k", "v")
        q, k, v = (split_heads(part, size, count) for part in projected)  # [B, heads, L, size]
        mixed = layers.attention(_norm(q, layer.q_norm), _norm(k, layer.k_norm), v, size, count, bias)
        x = x + layers.linear(mixed, layer.output).float()
        x = x + layers.swiglu(_norm(x, block.feed_forward_norm), block.feed_forward).float()
    x = _norm(x, adapter.output_norm) * valid.unsqueeze(2)
    is_last = valid - valid.op("Pad", [0, 0, 0, 1]).slice(1, 1)  # [B, L]: valid, and the next token is not
    last = (x * is_last.unsqueeze(2)).op("ReduceSum", [1], keepdims=0)
    return x, layers.mlp(last, adapter.global_mlp)


def keys_and_values(dit: DiT, text: Value) -> list[tuple[Value, Value]]:
    """Each block's normalised K and its V, both [B, heads, L, size]."""
    size, count = dit.spec.head_size, dit.spec.heads
    text = text.autocast()
    pairs = (layers.linears(text, block.cross_attention.key_value, "k", "v") for block in blocks(dit))
    return [(layers.rms_norm(split_heads(k, size, count), size), split_heads(v, size, count)) for k, v in pairs]


def embed_time(dit: DiT, times: Value) -> Value:
    """[B] to [B, d]."""
    graph = times.graph
    angles = (times * 1000).unsqueeze(1) * graph.tensor("time_conditioner.frequencies", layers.frequencies(128))
    return layers.mlp(graph.concat([angles.op("Cos"), angles.op("Sin")], -1), dit.time_conditioner.mlp)


def embed_patches(dit: DiT, patches: Value) -> Value:
    """[B, N, 128] to [B, N, d]."""
    return Product.of(patches.graph, dit.patch_embed).flattened().matmul(patches).float()


def read_text(dit: DiT, block: Block, x: Value, text: Text) -> Value:
    """Cross-attention: [B, N, d] to [B, N, d]."""
    layer = block.cross_attention
    mixed = spelling(x.graph).cross_attention(layers.linear(x, layer.query), text, dit.spec)
    return layers.linear(mixed, layer.output)


def transform(dit: DiT, x: Value, condition: Value, cos: Value, sin: Value, cross_attend: CrossAttend) -> Value:
    """Embedded patches [R, N, d] and conditions [R, d] to the residual [R, N, 128]. The stream stays in FP32."""
    graph, spec, stack = x.graph, dit.spec, blocks(dit)
    condition = condition.silu().unsqueeze(1).autocast()  # [R, 1, d]
    vectors = _modulation(dit, condition)
    modulation = spelling(graph).modulation(vectors, len(stack))  # each [R, 1, d]
    rope = spelling(graph).rope(cos, sin, spec)

    def modulate(x: Value, shift: Value, scale: Value) -> Value:
        return (layers.rms_norm(x, spec.width) * scale + shift).autocast()

    def join(x: Value, saved: Value, layer: nn.Linear) -> Value:
        return layers.linear(graph.concat([x.autocast(), saved], -1), layer).float()

    def apply(index: int, block: Block, x: Value) -> Value:
        m = modulation[9 * index : 9 * index + 9]  # shift, scale and gate of each branch
        x = x + m[2] * _self_attention(dit, block, modulate(x, m[0], m[1]), rope).float()
        x = x + m[5] * cross_attend(index, modulate(x, m[3], m[4])).float()
        return x + m[8] * _feed_forward(block, modulate(x, m[6], m[7])).float()

    x = through_blocks(dit, x, apply, join, keep=Value.autocast)
    shift, scale = (part.float() for part in layers.linears(condition, dit.final_modulation, "shift", "scale"))
    return layers.linear(modulate(x, shift, scale + 1), dit.final_head).float()


def _modulation(dit: DiT, condition: Value) -> Value:
    """[R, 9 * blocks, d]. Each scale has its 1 added."""
    offsets = torch.stack([block.modulation_offset for block in blocks(dit)])  # [blocks, 9, d]
    offsets[:, 1::3] += 1
    shared = layers.linear(condition, dit.shared_modulation).float().reshape(0, 1, 9, dit.spec.width)
    vectors = shared + condition.graph.tensor("modulation_offset.stacked", offsets)
    return vectors.reshape(0, 9 * len(offsets), dit.spec.width)


def _self_attention(dit: DiT, block: Block, x: Value, rope: Rope) -> Value:
    layer = block.self_attention
    mixed = spelling(x.graph).self_attention(x, Product.of(x.graph, layer.qkv), rope, dit.spec)
    return layers.linear(mixed, layer.output)


def _feed_forward(block: Block, x: Value) -> Value:
    fused, output = (Product.of(x.graph, layer) for layer in (block.feed_forward.input, block.feed_forward.output))
    gate, value = fused.cut("gate", "value")
    return spelling(x.graph).feed_forward(x, gate, value, output)


def _norm(x: Value, layer: AffineRMSNorm) -> Value:
    return layers.rms_norm(x, x.graph.parameter(layer.weight))
