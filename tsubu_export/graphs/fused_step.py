"""The DiT's step for ONNX Runtime on CUDA, in 23 kernels a block.

That library adds a bias in a kernel of its own, which moves as many bytes as the product before it. So tensors here
carry spare channels. Where one feeds a product, its first spare channel is 1, and the bias is the weight of that
channel. An attention has a spare head for this, whose values come out as they go in. In the residual stream the spare
channels are 0. That costs a fifth more arithmetic.
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import FLOAT, INT32, Value
from tsubu_export.graphs.dit import blocks, through_blocks
from tsubu_export.graphs.heads import pairs_to_halves, rotate
from tsubu_export.graphs.products import Product
from tsubu_export.graphs.spellings import fused
from tsubu_export.graphs.spellings.standard import EPSILON, Rope, Text
from tsubu_export.model.dit import Block, DiT, DiTSpec

SPARE = 32
"""Enough to keep every row of a matrix aligned. Below, D is d + SPARE."""
_MOST_PARTS = 32
"""Past this, or with unequal parts, a Split goes through host memory, which a CUDA graph can't replay."""
_OPEN = 32.0
"""A gate that SiLU leaves exactly as it is."""


@dataclass(frozen=True)
class _Modulation:
    """Of one branch. Its block's offset to the shift is left to the next product's bias."""

    shift: Value  # [R, N, D], with the spare 1
    scale: Value  # [R, 1, D], FP32 like the gate
    gate: Value
    ones: Value  # [R, D]
    epsilon: float

    def enter(self, x: Value) -> Value:
        return fused.multiply_add(self.shift, layers.rms_norm(x, self.scale, self.epsilon), self.ones)

    def leave(self, x: Value, result: Value) -> Value:
        return fused.multiply_add(x, result, self.gate.reshape(0, -1))


def residual(
    dit: DiT, patches: Value, condition: Value, rope: Rope, texts: list[Text], empty_reads: list[Tensor]
) -> Value:
    """Patches [R, N, 128] and conditions [R, d] to the residual [R, N, 128]. The stream stays in FP32."""
    graph, spec = patches.graph, dit.spec
    x = _onto_stream(Product.of(graph, dit.patch_embed).flattened()).matmul(patches).float()  # [R, N, D]
    *branches, last = _modulations(dit, condition, x.op("Shape"))
    rope = _rope_tables(rope, spec.head_size)

    def apply(index: int, block: Block, x: Value) -> Value:
        own, cross, feed = branches[3 * index : 3 * index + 3]
        x = own.leave(x, _self_attention(own.enter(x), block, rope, spec))
        x = cross.leave(x, _cross_attention(cross.enter(x), block, texts[index], empty_reads[index], spec))
        return feed.leave(x, _feed_forward(feed.enter(x), block))

    x = through_blocks(dit, x, apply, _join)
    return _absorb_bias(Product.of(graph, dit.final_head)).matmul(last.enter(x)).float()


def texts_by_row(dit: DiT, text: Text, row_text: Value, has_text: Value, cos: Value) -> list[Text]:
    """Each block's keys and values, [R, L, d + size], and the bias [R, 1, N, L], which Attention won't broadcast.

    The spare head is (1, 0, ...) in a row with text, and (0, 1, ...) in a row without, whose other heads are 0.
    """
    graph, spec, count = cos.graph, dit.spec, len(blocks(dit))
    both = graph.concat([text.keys, text.values], 1).autocast().transpose(0, 2, 1, 3)
    both = both.reshape(0, 0, 2 * count, spec.width).take(row_text)
    both = both.op("Pad", [0, spec.head_size], graph.constant(1, graph.dtype), [3])  # [R, L, 2 * blocks, d + size]
    kept = torch.zeros(2, 1, 1, spec.width + spec.head_size)
    kept[0, ..., spec.width + 1] = kept[1, ..., : spec.width + 1] = 1
    both = both * graph.tensor("text_channels", kept, graph.dtype).take(has_text.to(INT32))
    parts = [part.reshape(0, 0, -1) for part in _unstack(both, 2 * count, axis=2)]
    bias = text.bias.autocast().take(row_text).op("Expand", cos.slice(3, 0, 1).op("Shape"))
    return [Text(keys, values, bias) for keys, values in zip(parts[:count], parts[count:], strict=True)]


def _modulations(dit: DiT, condition: Value, shape: Value) -> list[_Modulation]:
    """Three for each block, and the head's, which has no gate."""
    graph, width, stack = condition.graph, dit.spec.width, blocks(dit)
    shifts, others = [0, 3, 6], [1, 2, 4, 5, 7, 8]  # the others are each branch's scale and gate

    def packed(shared: Tensor, final: Tensor) -> Tensor:
        """[ones, 4 shifts, 7 others] * D outputs."""
        shared, (shift, scale) = shared.unflatten(0, (9, width)), final.unflatten(0, (2, 1, width))
        return _pad(torch.cat([torch.zeros_like(shift), shared[shifts], shift, shared[others], scale]), 1, SPARE)

    weight = packed(dit.shared_modulation.weight, dit.final_modulation.weight)
    bias = packed(dit.shared_modulation.bias, dit.final_modulation.bias)
    bias[0] = bias[1:5, width] = 1
    product = Product(graph.role(dit.shared_modulation), weight.flatten(0, 1), bias.flatten(), ".packed")
    vectors = product.matmul(condition.silu()).reshape(0, 12, width + SPARE)
    ones, *shift = _unstack(vectors, 12, axis=1)[:5]
    ones, shift = ones.reshape(0, -1), [vector.op("Expand", shape) for vector in shift]

    # The spare zeros lower the stream's mean square by `share`, for which the scales and the epsilon make up.
    share, is_scale = width / (width + SPARE), torch.tensor([1.0, 0] * 3 + [1])[:, None]
    factors = share ** (is_scale / 2)
    offsets = _pad(torch.stack([block.modulation_offset[others] for block in stack]), 1, 1) + is_scale
    rest = vectors.slice(1, 5).float().unsqueeze(1) * graph.tensor("modulation_factors", factors)
    rest = rest + graph.tensor("modulation_offset.packed", _pad(offsets * factors, 2, SPARE))  # [R, blocks, 7, D]
    parts = _unstack(rest.reshape(0, 7 * len(stack), -1), 7 * len(stack), axis=1)
    places = [(branch, 7 * index + 2 * branch) for index in range(len(stack)) for branch in range(3)]
    chosen = [(shift[branch], parts[at], parts[at + 1]) for branch, at in places] + [(shift[3], parts[-1], parts[-1])]
    return [_Modulation(*three, ones, EPSILON * share) for three in chosen]


def _rope_tables(rope: Rope, size: int) -> Rope:
    if rope.cos.graph.dtype == FLOAT:
        return Rope(*(table.reshape(1, -1, 1, size) for table in rope))
    return Rope(*(table.slice(3, size // 2).reshape(-1, size // 2) for table in rope))


def _self_attention(x: Value, block: Block, rope: Rope, spec: DiTSpec) -> Value:
    graph, layer, size, count = x.graph, block.self_attention, spec.head_size, spec.heads + 1

    def by_head(outputs: Tensor) -> Tensor:
        q, k, v = (_pad(part, 0, size) for part in outputs.chunk(3))
        parts = pairs_to_halves(q, size), pairs_to_halves(k, size), v
        return torch.stack([part.unflatten(0, (count, size)) for part in parts], 1).flatten(0, 2)

    def positioned(start: int) -> Value:
        if graph.dtype == FLOAT:  # which the fused operator lacks
            normed = layers.rms_norm(heads.slice(3, start, start + size), size)
            return rotate(normed, *rope, size).reshape(0, 0, -1)
        return fused.norm_and_rotate(heads, start, size, *rope, EPSILON)

    qkv = Product.of(graph, layer.qkv).derive("by_head", by_head)
    cast(Tensor, qkv.bias)[-size] = 1  # the spare head's first value
    heads = _absorb_bias(qkv, block.modulation_offset[0]).matmul(x).reshape(0, 0, count, 3 * size)
    q, k, v = positioned(0), positioned(size), heads.slice(3, 2 * size).reshape(0, 0, -1)
    mixed = q.op("Attention", k, v, q_num_heads=count, kv_num_heads=count)
    return _onto_stream(_absorb_bias(Product.of(graph, layer.output), spare=size)).matmul(mixed)


def _cross_attention(x: Value, block: Block, text: Text, empty_read: Tensor, spec: DiTSpec) -> Value:
    """Of every row: picking out those with text, and putting them back, would take two more kernels."""
    graph, layer, size, count = x.graph, block.cross_attention, spec.head_size, spec.heads + 1
    query = Product.of(graph, layer.query).derive("spare_head", lambda outputs: _pad(outputs, 0, size))
    q = _absorb_bias(query, block.modulation_offset[3]).matmul(x).reshape(0, 0, count, size)
    q = q.op("RMSNormalization", graph.constant([1] * size, graph.dtype), axis=-1, epsilon=EPSILON).reshape(0, 0, -1)
    mixed = q.op("Attention", *text, q_num_heads=count, kv_num_heads=count)
    output = _absorb_bias(Product.of(graph, layer.output), spare=size)
    output.weight[:, spec.width + 1] = empty_read.flatten()
    return _onto_stream(output).matmul(mixed)


def _feed_forward(x: Value, block: Block) -> Value:
    graph, layer = x.graph, block.feed_forward
    both = Product.of(graph, layer.input).derive("spare", lambda outputs: _pad_halves(outputs, 0))
    gate, value = cast(Tensor, both.bias).chunk(2)
    gate[-SPARE], value[-SPARE] = _OPEN, 1 / _OPEN
    projected = _absorb_bias(both, block.modulation_offset[6]).matmul(x)
    if graph.dtype == FLOAT:  # so that this graph also runs on a processor, where the fused operator has no kernel
        gates, values = projected.split([len(gate)] * 2)
        hidden = gates.silu() * values
    else:
        hidden = fused.swiglu(projected)
    return _onto_stream(_absorb_bias(Product.of(graph, layer.output))).matmul(hidden)


def _join(x: Value, saved: Value, layer: nn.Linear) -> Value:
    product = Product.of(x.graph, layer)
    product = _onto_stream(replace(product, weight=_pad_halves(product.weight, 1)))
    return product.matmul(x.graph.concat([x, saved], -1)).float()


def _absorb_bias(product: Product, shift: Tensor | None = None, spare: int = SPARE) -> Product:
    """For an input with spare channels, to which `shift` has yet to be added."""
    bias = cast(Tensor, product.bias) + (0 if shift is None else product.weight @ shift)
    weight = _pad(torch.cat([product.weight, bias[:, None]], 1), 1, spare - 1)
    return replace(product, weight=weight, bias=None, suffix=f"{product.suffix}.with_bias")


def _onto_stream(product: Product) -> Product:
    return product.derive("spare", lambda outputs: _pad(outputs, 0, SPARE))


def _pad(tensor: Tensor, axis: int, count: int) -> Tensor:
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [0, count])


def _pad_halves(tensor: Tensor, axis: int) -> Tensor:
    return torch.cat([_pad(half, axis, SPARE) for half in tensor.chunk(2, axis)], axis)


def _unstack(x: Value, count: int, axis: int) -> list[Value]:
    if count <= _MOST_PARTS:
        return x.split([1] * count, axis)
    size = max(size for size in range(1, _MOST_PARTS + 1) if count % size == 0)
    return [one for group in x.split([size] * (count // size), axis) for one in group.split([1] * size, axis)]
