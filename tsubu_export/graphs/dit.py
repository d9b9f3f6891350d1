"""The DiT as graph pieces, from which the conditioner, the step and the five-input graph are put together."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import Value
from tsubu_export.model.dit import AdapterBlock, Block, DiT

CrossAttend = Callable[[int, Value], Value]
"""(block index, modulated image tokens) to that block's cross-attention output."""


def blocks(dit: DiT) -> list[Block]:
    return cast(list[Block], [*dit.input_blocks, *dit.middle_blocks, *dit.output_blocks])


def padding_bias(valid: Value) -> Value:
    """[B, L] of ones and zeros to an attention bias [B, 1, 1, L]."""
    return ((valid - 1) * -layers.MASKED).unsqueeze(1, 2)


def adapt_text(dit: DiT, hidden: Value, valid: Value) -> tuple[Value, Value]:
    """The adapted tokens [B, L, d] and the global text vector [B, d]."""
    adapter, size, count = dit.text_conditioner, dit.spec.head_size, dit.spec.heads
    bias = padding_bias(valid)
    x = layers.linear(layers.rms_norm(hidden, adapter.norm.weight), adapter.projection).float()
    for block in cast(Sequence[AdapterBlock], adapter.blocks):
        layer = block.self_attention
        projected = layers.linears(layers.rms_norm(x, block.attention_norm.weight), layer.qkv, 3)
        q, k, v = (layers.heads(part, size, count) for part in projected)
        q, k = layers.rms_norm(q, layer.q_norm.weight), layers.rms_norm(k, layer.k_norm.weight)
        x = x + layers.linear(layers.attention(q, k, v, size, count, bias), layer.output).float()
        x = x + layers.swiglu(layers.rms_norm(x, block.feed_forward_norm.weight), block.feed_forward).float()
    x = layers.rms_norm(x, adapter.output_norm.weight) * valid.unsqueeze(2)
    following = valid.op("Pad", [0, 0, 0, 1]).op("Slice", [1], [1 << 30], [1])
    last = (x * (valid - following).unsqueeze(2)).op("ReduceSum", [1], keepdims=0)
    return x, layers.mlp(last, adapter.global_mlp)


def keys_and_values(dit: DiT, text: Value) -> list[tuple[Value, Value]]:
    """Each block's normalised K and its V, both [B, heads, L, head size]."""
    size, count = dit.spec.head_size, dit.spec.heads
    text = text.autocast()
    pairs = (layers.linears(text, block.cross_attention.key_value, 2) for block in blocks(dit))
    return [(layers.rms_norm(layers.heads(k, size, count), size), layers.heads(v, size, count)) for k, v in pairs]


def embed_time(dit: DiT, times: Value) -> Value:
    angles = (times * 1000).unsqueeze(1) * layers.frequencies(128)
    return layers.mlp(times.graph.concat([angles.op("Cos"), angles.op("Sin")], -1), dit.time_conditioner.mlp)


def embed_patches(dit: DiT, patches: Value) -> Value:
    return layers.affine(patches, dit.patch_embed.weight.flatten(1), dit.patch_embed.bias).float()


def read_text(dit: DiT, block: Block, x: Value, key: Value, value: Value, bias: Value) -> Value:
    size, count = dit.spec.head_size, dit.spec.heads
    q = layers.rms_norm(layers.heads(layers.linear(x, block.cross_attention.query), size, count), size)
    return layers.linear(layers.attention(q, key, value, size, count, bias), block.cross_attention.output)


def read_text_fused(dit: DiT, block: Block, x: Value, key: Value, value: Value, bias: Value) -> Value:
    """`read_text` for keys and values [B, L, d] and a bias [B, 1, N, L]."""
    q, count = _norm_heads(layers.linear(x, block.cross_attention.query), dit.spec.head_size), dit.spec.heads
    mixed = q.autocast().op("Attention", key, value, bias, q_num_heads=count, kv_num_heads=count)
    return layers.linear(mixed, block.cross_attention.output)


def _norm_heads(x: Value, size: int) -> Value:
    return layers.rms_norm(x.reshape(0, 0, -1, size), size).reshape(0, 0, -1)


def transform(dit: DiT, x: Value, condition: Value, cos: Value, sin: Value, cross_attend: CrossAttend) -> Value:
    """Embedded patches [R, N, d] and conditions [R, d] to the residual [R, N, 128]. The stream stays in FP32."""
    width, stack = dit.spec.width, blocks(dit)
    condition = layers.silu(condition).unsqueeze(1).autocast()
    offsets = torch.stack([block.modulation_offset for block in stack])
    offsets[:, 1::3] += 1  # every branch multiplies by 1 + scale
    shared = layers.linear(condition, dit.shared_modulation).float().reshape(0, 1, 9, width)
    vectors = (shared + offsets).reshape(0, 9 * len(stack), width)
    if x.graph.dialect.processor:
        modulation = iter(vectors.split([1] * (9 * len(stack)), axis=1))
    else:  # past 32 outputs, ONNX Runtime's CUDA Split goes through host memory, which a CUDA graph can't replay
        modulation = (one for nine in vectors.split([9] * len(stack), axis=1) for one in nine.split([1] * 9, axis=1))
    if x.graph.dialect.fused:  # RotaryEmbedding wants half of each table, once for every row
        half, rows = dit.spec.head_size // 2, shared.op("Slice", [0, 0], [1, 1], [2, 3]).reshape(0, 1, 1) * 0
        cos, sin = (table.split([half, half])[1].reshape(1, -1, half) + rows for table in (cos, sin))

    def branch(x: Value, layer: Callable[[Value], Value]) -> Value:
        shift, scale, gate = next(modulation), next(modulation), next(modulation)
        return x + gate * layer((layers.rms_norm(x, width) * scale + shift).autocast()).float()

    def run(index: int, block: Block, x: Value) -> Value:
        x = branch(x, lambda y: _self_attention(dit, block, y, cos, sin))
        x = branch(x, lambda y: cross_attend(index, y))
        return branch(x, lambda y: layers.swiglu(y, block.feed_forward))

    saved: list[Value] = []
    for index, block in enumerate(stack):
        if index >= len(stack) - dit.spec.depth:
            x = layers.linear(x.graph.concat([x.autocast(), saved.pop()], -1), block.skip_proj).float()
        x = run(index, block, x)
        if index < dit.spec.depth:
            saved.append(x.autocast())
    shift, scale = (part.float() for part in layers.linears(condition, dit.final_modulation, 2))
    return layers.linear(layers.rms_norm(x, width) * (scale + 1) + shift, dit.final_head).float()


def _self_attention(dit: DiT, block: Block, x: Value, cos: Value, sin: Value) -> Value:
    layer, size, count = block.self_attention, dit.spec.head_size, dit.spec.heads

    def half_split(rows: Tensor) -> Tensor:
        # Scores don't change when Q and K are permuted alike, and rotating halves is cheaper than rotating pairs.
        return rows.unflatten(0, (count, size // 2, 2)).transpose(1, 2).flatten(0, 2)

    def positioned(weight: Tensor, bias: Tensor) -> Value:
        projected = layers.affine(x, half_split(weight), half_split(bias)).reshape(0, 0, count, size)
        return layers.rotate(layers.rms_norm(projected, size).transpose(0, 2, 1, 3), cos, sin, size)

    weights, biases = layer.qkv.weight.chunk(3), layer.qkv.bias.chunk(3)
    if x.graph.dialect.fused:  # Q and K share each kernel, and nothing is transposed
        both = layers.affine(x, *(torch.cat([half_split(q), half_split(k)]) for q, k, _ in (weights, biases)))
        both = _norm_heads(both, size).op("RotaryEmbedding", cos, sin, num_heads=2 * count)
        q, k = both.autocast().split([count * size] * 2)
        mixed = q.op("Attention", k, layers.affine(x, weights[2], biases[2]), q_num_heads=count, kv_num_heads=count)
        return layers.linear(mixed, layer.output)
    q, k = positioned(weights[0], biases[0]), positioned(weights[1], biases[1])
    v = layers.heads(layers.affine(x, weights[2], biases[2]), size, count)
    return layers.linear(layers.attention(q, k, v, size, count), layer.output)
