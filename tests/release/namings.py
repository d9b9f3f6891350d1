"""Ways in which an author could have named the card's DiT, as strategies that give {role: stored name}."""

import functools
import re

import torch
from hypothesis import strategies as st

from tsubu_export.model.dit import DiT

SELF = ["self_attention", "attn", "attn1", "self_attn", "sa", "attention", "selfAttn"]
CROSS = ["cross_attention", "attn2", "cross_attn", "ca", "cross", "xattn", "crossAttn", "text_attn"]
QUERY = ["query", "q", "to_q", "q_proj", "wq", "q_linear", "query_projection"]
OUTPUT = ["output", "out", "proj", "o_proj", "to_out.0", "out_proj", "wo", "c_proj", "output_projection"]
CHOICES = {
    "prefix": [[""], ["module."], ["_orig_mod."], ["ema."], ["model."], ["ema_model.module."]],
    "wrapper": [[""], ["_orig_mod."], ["block."]],
    "lists": [
        ["input_blocks", "middle_blocks", "output_blocks"],
        ["in_blocks", "mid_blocks", "out_blocks"],
        ["down", "mid", "up"],
        ["encoder", "bottleneck", "decoder"],
        ["encoder.layers", "middle.layers", "decoder.layers"],
        ["backbone.pre", "backbone.core", "backbone.post"],
        ["stages.0", "stages.1", "stages.2"],
        ["stage1", "stage2", "stage3"],
        ["encoder", "encoder", "decoder"],
        ["blocks"] * 3,
        ["transformer.layers"] * 3,
    ],
    "skips": [["{block}.skip_proj"], ["{block}.skip_linear"], ["skip_projs.{index}"], ["long_skips.{index}.proj"]],
    "self": [[name] for name in SELF],
    "cross": [[name] for name in CROSS],
    "query_output": [[query, output] for query in QUERY for output in OUTPUT],
    "fused": [["qkv", "key_value"], ["to_qkv", "to_kv"], ["qkv_proj", "kv_proj"], ["in_proj", "kv"]],
    "ffn": [["feed_forward"], ["ff"], ["mlp"], ["ffn"], ["swiglu"]],
    "ffn_layers": [["input", "output"], ["w12", "w3"], ["fc1", "fc2"], ["net.0.proj", "net.2"], ["gate_up", "down"]],
    "offset": [["modulation_offset"], ["scale_shift_table"], ["offset.weight"]],
    "adapter": [["blocks"], ["layers"], ["adapter"], ["adapter.blocks"]],
    "norms": [
        ["attention_norm", "feed_forward_norm"],
        ["norm1", "norm2"],
        ["ln_1", "ln_2"],
        ["norms.0", "norms.1"],
        ["attn_norm", "mlp_norm"],
        ["input_layernorm", "post_attention_layernorm"],
        ["norm", "norm_ff"],
        ["pre_attn_norm", "ffn_input_norm"],
    ],
    "head_norms": [
        ["q_norm", "k_norm"],
        ["norm_q", "norm_k"],
        ["norm.query_norm", "norm.key_norm"],
        ["qnorm", "knorm"],
    ],
    "scale": [["weight"], ["scale"], ["gamma"]],
    "mlp": [["0", "2"], ["fc1", "fc2"], ["linear_1", "linear_2"], ["in_layer", "out_layer"], ["net.0", "net.2"]],
    "projection": [["projection"], ["proj"], ["input_proj"], ["in_proj"]],
    "patch": [["patch_embed"], ["patch_embed.proj"]],
    "modulation": [["shared_modulation"], ["shared_modulation.1"]],
    "final": [["final_modulation", "final_head"], ["final_layer.adaLN_modulation.1", "final_layer.linear"]],
}
OPAQUE = ["lists", "self", "cross", "query_output", "fused", "ffn", "norms", "head_norms", "mlp", "projection", "final"]
CANONICAL = {key: options[0] for key, options in CHOICES.items()} | {"join": "."}


@functools.cache
def shapes_of(spec):
    with torch.device("meta"):
        return {role: tuple(tensor.shape) for role, tensor in DiT(spec).state_dict().items()}


def rename(spec, **changes):
    scheme = CANONICAL | changes
    return {role: scheme["prefix"][0] + _name(role, spec, scheme) for role in shapes_of(spec)}


def stored_shapes(spec, names):
    return {names[role]: shape for role, shape in shapes_of(spec).items()}


@st.composite
def schemes(draw, opaque=False):
    scheme = {key: draw(st.sampled_from(options)) for key, options in CHOICES.items()}
    scheme["join"] = draw(st.sampled_from("._"))  # "_" puts the projections flat in the block
    if opaque:
        labels = iter(draw(st.permutations([f"m{number}" for number in range(30)])))
        for key in sorted(draw(st.sets(st.sampled_from(OPAQUE), min_size=1))):
            hidden = {name: next(labels) for name in scheme[key] if draw(st.integers(0, 3))}
            scheme[key] = [hidden.get(name, name) for name in scheme[key]]
    return scheme


def _name(role, spec, s):
    if match := re.fullmatch(r"(input|middle|output)_blocks\.(\d+)\.(.+)", role):
        stage, index = ["input", "middle", "output"].index(match[1]), int(match[2])
        sizes = [spec.depth, spec.middle_depth]
        position = index + sum(sizes[k] for k in range(stage) if s["lists"][k] == s["lists"][stage])
        block = f"{s['lists'][stage]}.{position}"
        if match[3].startswith("skip_proj"):
            return match[3].replace("skip_proj", s["skips"][0].format(block=block, index=index))
        return f"{block}.{s['wrapper'][0]}{_inner(match[3], s)}"
    if match := re.fullmatch(r"text_conditioner\.blocks\.(\d+)\.(.+)", role):
        return f"text_conditioner.{s['adapter'][0]}.{match[1]}.{_inner(match[2], s)}"
    module, leaf = role.rsplit(".", 1)
    if module.endswith("norm"):
        return f"{module}.{s['scale'][0]}"
    if module[-1].isdigit():
        return f"{module[:-1]}{s['mlp'][module.endswith('2')]}.{leaf}"
    top = {
        "patch_embed": s["patch"][0],
        "shared_modulation": s["modulation"][0],
        "text_conditioner.projection": f"text_conditioner.{s['projection'][0]}",
        "final_modulation": s["final"][0],
        "final_head": s["final"][1],
    }
    return f"{top[module]}.{leaf}"


def _inner(role, s):
    if role == "modulation_offset":
        return s["offset"][0]
    *parts, leaf = role.split(".")
    leaf = s["scale"][0] if parts[-1].endswith("norm") else leaf
    outer = {"self_attention": s["self"][0], "cross_attention": s["cross"][0], "feed_forward": s["ffn"][0]}
    outer |= zip(["attention_norm", "feed_forward_norm"], s["norms"], strict=True)
    if parts[0] == "feed_forward":
        inner = dict(zip(["input", "output"], s["ffn_layers"], strict=True))
    else:
        roles = ["query", "output", "qkv", "key_value", "q_norm", "k_norm"]
        inner = dict(zip(roles, s["query_output"] + s["fused"] + s["head_norms"], strict=True))
    return s["join"].join([outer[parts[0]], *(inner[part] for part in parts[1:])]) + f".{leaf}"
