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
from tsubu_export.graphs.builder import FLOAT, Dialect, Graph, Value
from tsubu_runtime.bundle.manifest import MAX_TOKENS


@dataclass(frozen=True)
class _Tables:
    """Constants over token positions, cut to the prompt's length."""

    cos: Value
    sin: Value
    causal: Value  # 0 where a query may see a key
    identity: Value
    below: Value  # 1 strictly below the diagonal
    corners: list[Value]  # the lower left quarter of each diagonal block of 2, 4, 8... tokens


def encoder_graph(model: Any, dialect: Dialect) -> Graph:
    """`model` is Transformers' `Qwen3_5TextModel`; only its configuration and weights are read."""
    config = model.config
    if config.hidden_act != "silu":
        raise ReleaseError(f"the text encoder uses {config.hidden_act}, not Qwen3.5's silu; check --source")
    graph = Graph("encoder", dialect)
    shape = ["prompts", "tokens", config.hidden_size]
    x = graph.input("embeddings", shape)
    tables = _tables(x.size(1), model.rotary_emb)
    for layer, kind in zip(model.layers, config.layer_types, strict=False):
        normed = _norm(x, layer.input_layernorm, config).autocast()
        if kind == "linear_attention":
            x = x + _delta_net(normed, layer.linear_attn, config, tables).float()
        else:
            x = x + _gated_attention(normed, layer.self_attn, config, tables).float()
        normed = _norm(x, layer.post_attention_layernorm, config).autocast()
        gated = layers.silu(layers.linear(normed, layer.mlp.gate_proj)) * layers.linear(normed, layer.mlp.up_proj)
        x = x + layers.linear(gated, layer.mlp.down_proj).float()
    graph.output("hidden", shape, x)
    return graph


def _tables(length: Value, rotary: Any) -> _Tables:
    graph = length.graph

    def cut(table: Tensor, axes: int = 2) -> Value:
        ends = graph.concat([length] * axes, 0)
        return graph.constant(table, FLOAT).op("Slice", [0] * axes, ends, list(range(axes)))

    position = torch.arange(MAX_TOKENS)
    row, column = position[:, None], position[None, :]
    # Text has one position on all three multimodal axes, which makes this ordinary RoPE.
    cos, sin = layers.rotation_tables(row * rotary.inv_freq.float())
    halves = [1 << level for level in range((MAX_TOKENS - 1).bit_length())]
    return _Tables(
        cos=cut(cos * rotary.attention_scaling, 1),
        sin=cut(sin * rotary.attention_scaling, 1),
        causal=cut((column > row) * layers.MASKED),
        identity=cut(row == column),
        below=cut(row > column),
        corners=[cut((row // half % 2 == 1) & (column // half == row // half - 1)) for half in halves],
    )


def _norm(x: Value, norm: Any, config: Any) -> Value:
    return layers.rms_norm(x, 1 + norm.weight.float(), config.rms_norm_eps)


def _repeat_heads(x: Value, count: int, wanted: int) -> Value:
    return x if count == wanted else x.op("Gather", [head * count // wanted for head in range(wanted)], axis=1)


def _gated_attention(x: Value, layer: Any, config: Any, tables: _Tables) -> Value:
    size, count, shared = layer.head_dim, config.num_attention_heads, config.num_key_value_heads
    turning = int(size * config.rope_parameters.get("partial_rotary_factor", 1.0))

    def position(heads: Value, norm: Any) -> Value:
        heads = _norm(heads, norm, config)
        if turning == size:
            return layers.rotate(heads, tables.cos, tables.sin, size)
        front, rest = heads.split([turning, size - turning])
        return x.graph.concat([layers.rotate(front, tables.cos, tables.sin, turning), rest], -1)

    q, gate = layers.linear(x, layer.q_proj).reshape(0, 0, count, 2 * size).split([size, size])
    q = position(q.transpose(0, 2, 1, 3), layer.q_norm)
    k = position(layers.heads(layers.linear(x, layer.k_proj), size, shared), layer.k_norm)
    v = layers.heads(layers.linear(x, layer.v_proj), size, shared)
    k, v = (_repeat_heads(part, shared, count) for part in (k, v))
    mixed = layers.attention(q, k, v, size, count, tables.causal)
    return layers.linear(mixed * gate.reshape(0, 0, count * size).op("Sigmoid"), layer.o_proj)


def _delta_net(x: Value, layer: Any, config: Any, tables: _Tables) -> Value:
    """Gated DeltaNet with the whole prompt as one FP32 chunk, so there is no recurrent state."""
    key_size, key_count = config.linear_key_head_dim, config.linear_num_key_heads
    size, count = config.linear_value_head_dim, config.linear_num_value_heads

    def unit_heads(part: Value, length: float) -> Value:
        scale = torch.full([key_size], length * key_size**-0.5)  # an L2 norm is a scaled RMS norm
        normed = layers.rms_norm(layers.heads(part, key_size, key_count), scale, 1e-6 / key_size)
        return _repeat_heads(normed, key_count, count)

    def per_token(part: Value) -> Value:
        return part.transpose(0, 2, 1).unsqueeze(3)  # [B, heads, L, 1]

    mixed = layers.silu(_causal_convolution(layers.linear(x, layer.in_proj_qkv).float(), layer.conv1d.weight))
    q, k, v = mixed.split([key_size * key_count] * 2 + [size * count])
    q, k, v = unit_heads(q, key_size**-0.5), unit_heads(k, 1), layers.heads(v, size, count)
    strength = per_token(layers.linear(x, layer.in_proj_b).float().op("Sigmoid"))
    rate = _softplus(layers.linear(x, layer.in_proj_a).float() + layer.dt_bias) * -layer.A_log.float().exp()
    # Summing each span on its own avoids the cancellation in a difference of two long running sums.
    decay = ((per_token(rate) * tables.below).op("CumSum", 2) + tables.causal).op("Exp")

    keys = k.transpose(0, 1, 3, 2)
    written = _invert((k @ keys) * decay * strength, tables) @ (v * strength)
    read = (((q @ keys) * decay) @ written).transpose(0, 2, 1, 3)
    read = layers.rms_norm(read, layer.norm.weight, config.rms_norm_eps).reshape(0, 0, size * count)
    return layers.linear(read * layers.silu(layers.linear(x, layer.in_proj_z).float()), layer.out_proj)


def _softplus(x: Value) -> Value:
    """Some libraries' Softplus overflows on large inputs."""
    return x.op("Relu") + (x.op("Abs") * -1).op("Softplus")


def _causal_convolution(x: Value, weight: Tensor) -> Value:
    """A depthwise convolution along the tokens of [B, L, C], as shifted sums that need no transposes."""
    taps = weight[:, 0].T
    padded = x.op("Pad", [0, len(taps) - 1, 0, 0, 0, 0])
    total = x * taps[-1]
    for start, tap in enumerate(taps[:-1]):
        total = total + padded.op("Slice", [start], [start + 1 - len(taps)], [1]) * tap
    return total


def _invert(matrix: Value, tables: _Tables) -> Value:
    """The inverse of I + the part of `matrix` below its diagonal, by doubling inverted diagonal blocks.

    A power series is shorter to write, but explodes on repeated tokens.
    """
    inverse = tables.identity - matrix * tables.corners[0]
    for corner in tables.corners[1:]:
        inverse = inverse - inverse @ (matrix * corner) @ inverse
    return inverse
