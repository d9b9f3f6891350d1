"""Binds stored tensor names to the reference DiT's parameters."""

from dataclasses import dataclass
from pathlib import Path

from tsubu_export.reference.dit import DiTSpec
from tsubu_export.release.files import read_shapes


@dataclass(frozen=True)
class Binding:
    spec: DiTSpec
    names: dict[str, str]
    ignored: dict[str, str]


def bind_file(path: Path, text_width: int, boundary_mean: tuple[float, ...], key_map: Path | None) -> Binding:
    shapes = read_shapes(path)
    width = shapes["patch_embed.weight"][0]

    def count(name: str) -> int:
        return len({key.removeprefix(name).split(".")[1] for key in shapes if key.startswith(name)})

    spec = DiTSpec(
        width,
        width // shapes["text_conditioner.blocks.0.self_attention.q_norm.weight"][0],
        count("input_blocks"),
        count("middle_blocks"),
        shapes["input_blocks.0.feed_forward.output.weight"][1],
        shapes["text_conditioner.blocks.0.feed_forward.output.weight"][1],
        count("text_conditioner.blocks"),
        text_width,
    )
    return Binding(spec, {name: name for name in shapes}, {})
