"""What a release could have stored otherwise than the card's plain reading has it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tsubu_export.model.dit import DiTSpec
from tsubu_export.proof.questions import Axis, Orientation, Places, Question, Rows
from tsubu_export.release.inventory import role_shapes

_DIT, _ADAPTER = r"\w+_blocks\.\d+", r"text_conditioner\.blocks\.\d+"


def for_the_model(spec: DiTSpec) -> list[Question]:
    """An author writes a block once, so each answer holds for every block of its kind."""
    return [
        *_orders(spec),
        *_modules(spec, r"(?!.*blocks\.).+" + (r"|.+skip_proj.+" if spec.depth == 1 else "")),
        *_dit_block(spec, _DIT, "the DiT"),
        *_any_block(spec, _ADAPTER, "the adapter", spec.adapter_ffn),
        *(replace(question, stated=True) for question in _ends(spec)),
    ]


def for_single_blocks(spec: DiTSpec) -> list[Question]:
    found: list[Question] = []
    for block in _blocks(spec, _DIT):
        found += _dit_block(spec, re.escape(block), block)
    for block in _blocks(spec, _ADAPTER):
        found += _any_block(spec, re.escape(block), block, spec.adapter_ffn)
    return [replace(question, stated=True) for question in found]


def _roles(spec: DiTSpec, pattern: str) -> tuple[str, ...]:
    return tuple(role for role in role_shapes(spec) if re.fullmatch(pattern, role))


def _blocks(spec: DiTSpec, pattern: str) -> list[str]:
    return list(dict.fromkeys(match[0] for role in role_shapes(spec) if (match := re.match(pattern, role))))


def _orders(spec: DiTSpec) -> Iterator[Places]:
    def places(blocks: str, contents: str) -> dict[str, tuple[str, ...]]:
        return {block: _roles(spec, rf"{re.escape(block)}\.{contents}") for block in _blocks(spec, blocks)}

    runs = (spec.depth, spec.middle_depth, spec.depth)
    yield Places("the order of the blocks", places(_DIT, "(?!skip_proj).+"), runs)
    yield Places("the order of the long skips", places(r"output_blocks\.\d+", "skip_proj.+"), [spec.depth])
    yield Places("the order of the adapter's blocks", places(_ADAPTER, ".+"), [spec.adapter_depth])


def _modules(spec: DiTSpec, pattern: str, owner: str = "") -> Iterator[Question]:
    """Of the roles that match: those of equal shape could trade places, and the square ones could be transposed."""
    shapes = role_shapes(spec)
    classes: dict[tuple[int, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for role in _roles(spec, pattern):
        module = re.sub(r"\.(weight|bias)$", "", role)
        name = re.sub(r".*blocks\.\d+\.", "", module)
        classes[shapes.get(f"{module}.weight", shapes[role])][name].append(role)
    prefix = f"{owner}'s " if owner else ""
    for shape, places in classes.items():
        yield Places(f"{prefix}roles of equal shape", places)
        if len(shape) == 2 and shape[0] == shape[1]:
            for name, roles in places.items():
                yield Orientation(prefix + name, tuple(role for role in roles if role.endswith("weight")), stated=True)


def _fused(spec: DiTSpec, topic: str, pattern: str, *parts: str) -> Rows:
    axes: list[Axis] = [("part", parts), ("head", spec.heads), ("channel", spec.head_size)]
    return Rows(topic, _roles(spec, pattern), axes, ["head part channel", "head channel part"])


def _any_block(spec: DiTSpec, block: str, owner: str, ffn: int) -> Iterator[Question]:
    yield from _modules(spec, rf"{block}\.(?!skip_proj).+", owner)
    yield _fused(spec, f"{owner}'s QKV rows", rf"{block}\.self_attention\.qkv\..+", "q", "k", "v")
    swiglu = _roles(spec, rf"{block}\.feed_forward\.input\..+")
    yield Rows(
        f"{owner}'s SwiGLU rows", swiglu, [("part", ("gate", "value")), ("channel", ffn)], ["channel part"], stated=True
    )


def _dit_block(spec: DiTSpec, block: str, owner: str) -> Iterator[Question]:
    yield from _any_block(spec, block, owner, spec.ffn)
    yield _fused(spec, f"{owner}'s key and value rows", rf"{block}\.cross_attention\.key_value\..+", "k", "v")
    yield Rows(
        f"{owner}'s RoPE channels",
        _roles(spec, rf"{block}\.self_attention\.qkv\..+"),
        [("axis", ("x", "y")), ("frequency", spec.head_size // 4), ("pair", ("even", "odd"))],
        ["axis pair frequency", "pair axis frequency", "frequency axis pair"],
        repeats=2 * spec.heads,
        untouched=spec.width,
        stated=True,
    )


def _ends(spec: DiTSpec) -> Iterator[Rows]:
    """The card states these. A slip in it, or in how it was understood, would spoil the pictures just as well."""
    width = ("channel", spec.width)
    skips, modulation, head = (_roles(spec, p) for p in (r".+skip_proj\.weight", "final_mod.+", "final_head.+"))
    yield Rows("the long skips' columns", skips, [("part", ("current", "saved")), width], axis=1)
    yield Rows("the final modulation's rows", modulation, [("part", ("shift", "scale")), width])
    patch: list[Axis] = [("channel", spec.channels), ("y", 2), ("x", 2)]
    yield Rows("the final head's rows", head, patch, ["y x channel", "channel x y"])
    time: list[Axis] = [("wave", ("cos", "sin")), ("frequency", 128)]
    yield Rows("the time features", ("time_conditioner.mlp.0.weight",), time, ["frequency wave"], axis=1)
    size: list[Axis] = [("scalar", 7), ("wave", ("sin", "cos")), ("frequency", 32)]
    nestings = ["scalar frequency wave", "wave scalar frequency"]
    yield Rows("the size features", ("micro_conditioner.mlp.0.weight",), size, nestings, axis=1)
