"""The text encoder stage: Qwen3.5 layers over embedding rows that the host has looked up.

Every layer is causal, so padding on the right can't reach a real token and no mask is needed.
The residual stream stays in FP32, where a language model's few huge activations are safe.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.graphs import layers
from tsubu_export.graphs.builder import FLOAT, Graph, Value
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.heads import rotate, rotation_tables, split_heads
from tsubu_runtime.bundle.manifest import MAX_TOKENS


@dataclass(frozen=True)
class _Tables:
    """Constants over token positions, cut to the prompt's length."""

    cos: Value  # [L, rotated size]
    sin: Value
    causal: Value  # [L, L], like the rest; 0 where a query may see a key
    identity: Value
    below: Value  # 1 strictly below the diagonal
    corners: list[Value]  # the lower left quarter of each diagonal block of 2, 4, 8... tokens


def encoder_graph(model: Any, dialect: Dialect) -> Graph:
    """`model` is Transformers' `Qwen3_5TextModel`; only its configuration and weights are read."""
    config = model.config
    if config.hidden_act != "silu":
        raise ReleaseError(f"the text encoder uses {config.hidden_act}, not Qwen3.5's silu; check --source")
    graph = Graph("encoder", dialect, model)
    shape = ["prompts", "tokens", config.hidden_size]
    x = graph.input("embeddings", shape)  # [B, L, d]
    tables = _tables(x.size(1), model.rotary_emb)
    for layer, kind in zip(model.layers, config.layer_types, strict=False):
        normed = _norm(x, layer.input_layernorm, config).autocast()
        if kind == "linear_attention":
            x = x + _delta_net(normed, layer.linear_attn, config, tables).float()
        else:
            x = x + _gated_attention(normed, layer.self_attn, config, tables).float()
        normed = _norm(x, layer.post_attention_layernorm, config).autocast()
        gated = layers.linear(normed, layer.mlp.gate_proj).silu() * layers.linear(normed, layer.mlp.up_proj)
        x = x + layers.linear(gated, layer.mlp.down_proj).float()
    graph.output("hidden", shape, x)
    return graph


def _tables(length: Value, rotary: Any) -> _Tables:
    graph = length.graph

    def cut(name: str, table: Tensor, axes: int = 2) -> Value:
        ends = graph.concat([length] * axes, 0)
        return graph.tensor(f"positions.{name}", table).op("Slice", [0] * axes, ends, list(range(axes)))

    def corners(half: int) -> Tensor:
        return (row // half % 2 == 1) & (column // half == row // half - 1)

    position = torch.arange(MAX_TOKENS)
    row, column = position[:, None], position[None, :]
    # Text has one position on all three multimodal axes, which makes this ordinary RoPE.
    cos, sin = rotation_tables(row * rotary.inv_freq.float())
    halves = [1 << level for level in range((MAX_TOKENS - 1).bit_length())]
    return _Tables(
        cos=cut("cos", cos * rotary.attention_scaling, 1),
        sin=cut("sin", sin * rotary.attention_scaling, 1),
        causal=cut("causal", (column > row) * layers.MASKED),
        identity=cut("identity", row == column),
        below=cut("below", row > column),
        corners=[cut(f"corners_{2 * half}", corners(half)) for half in halves],
    )


def _norm(x: Value, norm: Any, config: Any) -> Value:
    scale = x.graph.tensor(f"{x.graph.role(norm.weight)}.plus_one", 1 + norm.weight.float())
    return layers.rms_norm(x, scale, config.rms_norm_eps)


def _repeat_heads(x: Value, count: int, wanted: int) -> Value:
    return x if count == wanted else x.op("Gather", [head * count // wanted for head in range(wanted)], axis=1)


def _gated_attention(x: Value, layer: Any, config: Any, tables: _Tables) -> Value:
    size, count, shared = layer.head_dim, config.num_attention_heads, config.num_key_value_heads
    turning = int(size * config.rope_parameters.get("partial_rotary_factor", 1.0))

    def position(heads: Value, norm: Any) -> Value:
        heads = _norm(heads, norm, config)
        if turning == size:
            return rotate(heads, tables.cos, tables.sin, size)
        front, rest = heads.split([turning, size - turning])
        return x.graph.concat([rotate(front, tables.cos, tables.sin, turning), rest], -1)

    q, gate = layers.linear(x, layer.q_proj).reshape(0, 0, count, 2 * size).split([size, size])
    q = position(q.transpose(0, 2, 1, 3), layer.q_norm)  # [B, heads, L, size]
    k = position(split_heads(layers.linear(x, layer.k_proj), size, shared), layer.k_norm)  # [B, shared, L, size]
    v = split_heads(layers.linear(x, layer.v_proj), size, shared)
    k, v = (_repeat_heads(part, shared, count) for part in (k, v))
    mixed = layers.attention(q, k, v, size, count, tables.causal)  # [B, L, heads * size]
    return layers.linear(mixed * gate.reshape(0, 0, count * size).op("Sigmoid"), layer.o_proj)


def _delta_net(x: Value, layer: Any, config: Any, tables: _Tables) -> Value:
    """Gated DeltaNet with the whole prompt as one FP32 chunk, so there is no recurrent state."""
    key_size, key_count = config.linear_key_head_dim, config.linear_num_key_heads
    size, count = config.linear_value_head_dim, config.linear_num_value_heads
    graph = x.graph

    def unit_heads(part: Value, length: float) -> Value:
        scale = graph.constant([length * key_size**-0.5] * key_size, FLOAT)  # an L2 norm is a scaled RMS norm
        normed = layers.rms_norm(split_heads(part, key_size, key_count), scale, 1e-6 / key_size)
        return _repeat_heads(normed, key_count, count)

    def per_token(part: Value) -> Value:
        return part.transpose(0, 2, 1).unsqueeze(3)  # [B, heads, L, 1]

    mixed = _causal_convolution(layers.linear(x, layer.in_proj_qkv).float(), layer.conv1d.weight).silu()
    q, k, v = mixed.split([key_size * key_count] * 2 + [size * count])
    q, k, v = unit_heads(q, key_size**-0.5), unit_heads(k, 1), split_heads(v, size, count)  # [B, heads, L, size]
    strength = per_token(layers.linear(x, layer.in_proj_b).float().op("Sigmoid"))
    interval = layers.softplus(layers.linear(x, layer.in_proj_a).float() + graph.parameter(layer.dt_bias))
    rate = interval * graph.tensor(f"{graph.role(layer.A_log)}.minus_exp", -layer.A_log.float().exp())  # [B, L, heads]
    # Summing each span on its own avoids the cancellation in a difference of two long running sums.
    decay = ((per_token(rate) * tables.below).op("CumSum", 2) + tables.causal).op("Exp")  # [B, heads, L, L]

    keys = k.transpose(0, 1, 3, 2)
    written = _invert((k @ keys) * decay * strength, tables) @ (v * strength)  # [B, heads, L, size]
    read = (((q @ keys) * decay) @ written).transpose(0, 2, 1, 3)  # [B, L, heads, size]
    read = layers.rms_norm(read, graph.parameter(layer.norm.weight), config.rms_norm_eps).reshape(0, 0, size * count)
    return layers.linear(read * layers.linear(x, layer.in_proj_z).float().silu(), layer.out_proj)


def _causal_convolution(x: Value, weight: Tensor) -> Value:
    """A depthwise convolution along the tokens of [B, L, C], as shifted sums that need no transposes."""
    taps = [x.graph.tensor(f"{x.graph.role(weight)}.tap_{index}", tap) for index, tap in enumerate(weight[:, 0].T)]
    padded = x.op("Pad", [0, len(taps) - 1, 0, 0, 0, 0])
    total = x * taps[-1]
    for start, tap in enumerate(taps[:-1]):
        total = total + padded.slice(1, start, start + 1 - len(taps)) * tap
    return total


def _invert(matrix: Value, tables: _Tables) -> Value:
    """The inverse of I + the part of `matrix` below its diagonal, by doubling inverted diagonal blocks.

    A power series is shorter to write, but explodes on repeated tokens.
    """
    inverse = tables.identity - matrix * tables.corners[0]
    for corner in tables.corners[1:]:
        inverse = inverse - inverse @ (matrix * corner) @ inverse
    return inverse
