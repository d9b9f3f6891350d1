"""Lists the parts of a model that can be left out, shuffled or exchanged, by their names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations, pairwise

from torch import nn

type Pairs = list[tuple[str, str]]
_LAYER = re.compile(r"(.*(?:blocks|layers|resnets|attentions)\.\d+)\.(.+)")


def branches(model: nn.Module, endings: tuple[str, ...]) -> list[str]:
    return [name for name, _ in model.named_modules() if name.endswith(endings)]


def matrices(model: nn.Module) -> list[str]:
    return [name for name, tensor in model.named_parameters() if tensor.ndim > 1]


def by_kind(names: Iterable[str]) -> dict[str, list[str]]:
    """The same part of every layer."""
    kinds = defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?:input_|middle_|output_)?(blocks|layers)\.\d+", r"\1.*", name)].append(name)
    return kinds


def exchanges_by_kind(model: nn.Module) -> dict[str, Pairs]:
    """Two roles of equal shape, in every layer that has them."""
    found: dict[str, Pairs] = defaultdict(list)
    for (_, first, second), pairs in _equal_roles(model).items():
        found[f"every {first} and {second}"] += pairs
    return found


def single_exchanges(model: nn.Module) -> dict[str, Pairs]:
    """Two roles of equal shape in one layer, or two neighbouring layers."""
    found = {f"{layer}.{first} and {second}": pairs for (layer, first, second), pairs in _equal_roles(model).items()}
    for (first, shapes), (second, others) in pairwise(_layers(model).items()):
        if shapes == others:
            found[f"{first} and {second}"] = [(f"{first}.{name}", f"{second}.{name}") for name in shapes]
    return found


def _equal_roles(model: nn.Module) -> dict[tuple[str, str, str], Pairs]:
    """By layer and both roles. A weight takes its bias along."""
    found = {}
    for layer, shapes in _layers(model).items():
        roles: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, shape in shapes.items():
            role = re.sub(r"\.(weight|bias)$", "", name)
            roles[role][name.removeprefix(role)] = shape
        for first, second in combinations(roles, 2):
            if roles[first] == roles[second]:
                pairs = [(f"{layer}.{first}{leaf}", f"{layer}.{second}{leaf}") for leaf in roles[first]]
                found[layer, first, second] = pairs
    return found


def _layers(model: nn.Module) -> dict[str, dict[str, tuple[int, ...]]]:
    """The shapes of each layer's parameters."""
    layers: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, tensor in model.named_parameters():
        if match := _LAYER.fullmatch(name):
            layers[match[1]][match[2]] = tuple(tensor.shape)
    return layers
