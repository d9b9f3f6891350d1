"""Finds the roles of a user's tensors, which are named as the release names them or as tsubu's PyTorch model does.

The two differ in more than names where the proof has re-read the release: tsubu's model has the card's layout.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.release.files import JOIN, Shape, some
from tsubu_export.release.inventory import plain, shared_length
from tsubu_export.release.options import TrainedOn
from tsubu_export.release.reading import Reading

_INNER_WRAPPER = re.compile(r"(?<![^_])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)_")
_OUTER_WRAPPERS = (
    *("base_model", "diffusion_model", "model", "module", "ema", "net", "dit", "transformer", "unet"),
    *("lora", "lycoris"),
)


def _flat(name: str) -> str:
    """The `lora_down` naming has underscores for dots."""
    return _INNER_WRAPPER.sub("", name.replace(".", "_"))


@dataclass(frozen=True)
class Naming:
    trained_on: TrainedOn
    reading: Reading
    shapes: Mapping[str, Shape]  # by the names that `reading` has

    @cached_property
    def _prefix(self) -> list[str]:
        """What all its names start with, such as "ema.model"."""
        addresses = [tuple(name.split(".")) for name in self.shapes]
        return list(addresses[0][: shared_length(addresses)])

    @cached_property
    def _by_flat_name(self) -> dict[str, str]:
        return {_flat(name.split(".", len(self._prefix))[-1]): name for name in self.shapes}

    def find(self, name: str) -> str | None:
        """This naming's word for a user's tensor, whatever wrappers the model was in when it was saved."""
        flat = _flat(name)
        while flat not in self._by_flat_name:
            wrapper = next((each for each in (*self._prefix, *_OUTER_WRAPPERS) if flat.startswith(f"{each}_")), None)
            if wrapper is None:
                return None
            flat = flat.removeprefix(f"{wrapper}_")
        return self._by_flat_name[flat]


@dataclass(frozen=True)
class Match:
    """A file's tensors under one naming."""

    naming: Naming
    own: dict[str, str]  # the naming's name -> the file's

    @cached_property
    def sources(self) -> dict[str, list[str | None]]:
        """The file's tensors for each role that it touches. Of a role's Q, K and V, an adapter may lack some."""
        found = {role: [*map(self.own.get, name.split(JOIN))] for role, name in self.naming.reading.names.items()}
        return {role: parts for role, parts in found.items() if any(parts)}

    def parameters(self, read: Callable[[str], Tensor], like: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each of those roles in the card's layout, with zeros for what the file lacks."""
        reading, shapes = self.naming.reading, self.naming.shapes
        for role in self.sources:
            name = reading.names[role]
            parts = [
                read(self.own[part]).flatten() if part in self.own else torch.zeros(math.prod(shapes[part]))
                for part in name.split(JOIN)
            ]
            yield role, reading.parameters({name: torch.cat(parts)}, {role: like[role]})[role]

    def agrees_with(self, other: "Match") -> bool:
        rearranged = self.naming.reading.rearranged | other.naming.reading.rearranged
        return self is other or (self.sources == other.sources and not rearranged & self.sources.keys())


def matches(path: Path, shapes: Mapping[str, Shape], namings: list[Naming], whole: bool) -> list[Match]:
    """Under each naming that has a place for every tensor and, if the file is to be `whole`, no place to spare."""
    attempts = [_match(shapes, naming, whole) for naming in namings]
    if found := [match for match, faults in attempts if not any(faults.values())]:
        return found
    faults = min((faults for _, faults in attempts), key=lambda faults: sum(map(len, faults.values())))
    listed = "; ".join(f"{kind}: {some(names, 3)}" for kind, names in faults.items() if names)
    examples = dict.fromkeys(naming.reading.names["input_blocks.0.self_attention.qkv.weight"] for naming in namings)
    raise ReleaseError(
        f"{path} doesn't fit this model's DiT ({listed}). Check --model, and that the file is for the DiT alone, "
        f"with names like {' or '.join(examples)}."
    )


def _match(shapes: Mapping[str, Shape], naming: Naming, whole: bool) -> tuple[Match, dict[str, list[str]]]:
    own: dict[str, str] = {}
    unknown, repeated, misshapen = [], [], []
    for name, shape in shapes.items():
        if (found := naming.find(name)) is None:
            unknown.append(name)
        elif own.setdefault(found, name) != name:
            repeated.append(f"{own[found]} and {name}")
        elif plain({found: shape}) != plain({found: naming.shapes[found]}):
            misshapen.append(f"{name} is {list(shape)}, not {list(naming.shapes[found])}")
    missing = [name for name in naming.shapes if name not in own] if whole else []
    faults = {"unknown": unknown, "given twice": repeated, "of the wrong shape": misshapen, "missing": missing}
    return Match(naming, own), faults
