"""Binds stored tensor names to the reference DiT's parameters: in exactly one way, or not at all."""

import json
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.dit import DiTSpec
from tsubu_export.release import inventory, vocabulary
from tsubu_export.release.blocks import Block, Undecided, find_blocks, find_skips, order_adapter, order_blocks
from tsubu_export.release.files import open_tensors, read_object, read_shapes, some
from tsubu_export.release.inventory import Module, Shapes
from tsubu_export.release.matching import Reading, readings

IGNORE = "ignore"  # the key map's one key that is not a role
LARGEST_CONSTANT = 128


@dataclass(frozen=True)
class Binding:
    spec: DiTSpec
    names: dict[str, str]  # role -> stored name
    ignored: dict[str, str]  # stored name -> reason


def bind_file(path: Path, text_width: int, boundary_mean: tuple[float, ...], key_map: Path | None) -> Binding:
    shapes = read_shapes(path)
    small = [name for name, shape in shapes.items() if 0 < math.prod(shape) <= LARGEST_CONSTANT]
    with open_tensors(path) as file:
        meanings = {name: inventory.known_constant(name, file.get_tensor(name), boundary_mean) for name in small}
    constants = {name: meaning for name, meaning in meanings.items() if meaning and not name.endswith("bias")}
    rest = {name: shape for name, shape in shapes.items() if name not in constants}
    binding = bind(rest, text_width, read_object(key_map) if key_map else {})
    for name, meaning in constants.items():
        if meaning == "RoPE frequencies" and 4 * math.prod(shapes[name]) != binding.spec.head_size:
            raise ReleaseError(
                f"{name} in {path} is a RoPE table of another size than the model card's, so pictures would be wrong. "
                "Check that this is an EMA snapshot of the release."
            )
    return Binding(binding.spec, binding.names, constants | binding.ignored)


def bind(stored: Shapes, text_width: int, key_map: Mapping[str, Any]) -> Binding:
    patterns = key_map.get(IGNORE, [])
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ReleaseError(f'"{IGNORE}" in the --key-map file must be a list of tensor names; * is a wildcard.')
    ignored = {name: "listed in --key-map" for name in stored if any(fnmatchcase(name, p) for p in patterns)}
    shapes = inventory.fuse_adapter_projections(inventory.plain({n: s for n, s in stored.items() if n not in ignored}))
    spec = inventory.infer_spec(shapes, text_width)
    roles = inventory.role_shapes(spec)
    names = _given(key_map, roles, shapes)
    if len(names) < len(roles):
        try:
            names = _deduce(spec, roles, shapes, names) | names
        except Undecided as undecided:
            raise _refusal(undecided, key_map, names, roles, shapes) from None
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ReleaseError(f"With this --key-map, {some(twice)} would fill two roles. Give each tensor one role.")
    return Binding(spec, {role: names[role] for role in roles}, ignored)


def _given(key_map: Mapping[str, Any], roles: Shapes, shapes: Shapes) -> dict[str, str]:
    """The key map's answers. A list of several candidates is a question that is still open."""
    names: dict[str, str] = {}
    for role, value in key_map.items():
        name = value[0] if isinstance(value, list) and len(value) == 1 else value
        if role == IGNORE:
            continue
        if role not in roles:
            example = f"such as {next(iter(roles))}"
            raise ReleaseError(
                f"--key-map: {role!r} is not a role. Keys are roles, {example}; values are stored names."
            )
        if isinstance(name, list):
            continue
        if not isinstance(name, str) or name not in shapes:
            raise ReleaseError(f"--key-map: the weights have no tensor {name!r}, which is given for {role}.")
        if shapes[name] != roles[role]:
            raise ReleaseError(f"--key-map: {name} is {list(shapes[name])}, and {role} needs {list(roles[role])}.")
        if name in names.values():
            raise ReleaseError(f"--key-map: {name} is given for two roles. Give each tensor one role.")
        names[role] = name
    return names


def _deduce(spec: DiTSpec, role_shapes: Shapes, shapes: Shapes, given: Mapping[str, str]) -> dict[str, str]:
    roles = {".".join(role.address): role for role in inventory.modules_of(role_shapes)}
    modules = inventory.modules_of(shapes)
    if len(modules) != len(roles) or len({module.address for module in modules}) != len(roles):
        raise Undecided("the names don't pair each weight with its bias")
    owners = {name: module for module in modules for name in (module.weight, module.bias) if name}
    pins = {
        name: owners[given[tensor]]
        for name, role in roles.items()
        for tensor in (role.bias, role.weight)
        if tensor and tensor in given
    }

    def under(prefix: str) -> Shapes:
        return {name.removeprefix(prefix): role.shape for name, role in roles.items() if name.startswith(prefix)}

    skip = (spec.width, 2 * spec.width)
    blocks = order_blocks(find_blocks(modules, [*under("input_blocks.0.").values()], skip), spec, pins)
    adapter = order_adapter(find_blocks(modules, [*under("text_conditioner.blocks.0.").values()]), spec)
    inside = {module for block in (blocks | adapter).values() for module in block.modules}
    loose = [module for module in modules if module not in inside]
    if not any(block.has_skip for block in blocks.values()):
        pins |= find_skips(loose, spec, pins)

    found: dict[str, Module] = dict(pins)
    questions: dict[str, list[str]] = {}
    top = {name: role.shape for name, role in roles.items() if "blocks." not in name}
    kinds: list[tuple[vocabulary.Clues, dict[str, tuple[Block, Shapes]]]] = [
        (vocabulary.BLOCK, {f"{name}.": (block, under(f"{name}.")) for name, block in blocks.items()}),
        (vocabulary.ADAPTER, {f"{name}.": (block, under(f"{name}.")) for name, block in adapter.items()}),
        (vocabulary.TOP, {"": (Block((), tuple(loose)), top)}),
    ]
    for clues, groups in kinds:
        for role, candidates in _fill(groups, clues, pins).items():
            if isinstance(candidates, Module):
                found[role] = candidates
            else:
                questions[roles[role].weight] = [module.weight for module in candidates]
    if questions:
        raise Undecided("the names leave some roles open", questions)
    weights = {roles[name].weight: module.weight for name, module in found.items()}
    return weights | {str(roles[name].bias): module.bias for name, module in found.items() if module.bias}


def _fill(
    groups: Mapping[str, tuple[Block, Shapes]], clues: vocabulary.Clues, pins: Mapping[str, Module]
) -> dict[str, Module | list[Module]]:
    """Each role's module, or its candidates. Blocks of a kind are alike, so one answer serves them all."""
    inner = {p: {m.address[len(block.address) :]: m for m in block.modules} for p, (block, _) in groups.items()}
    taught: dict[str, set[vocabulary.Address]] = defaultdict(set)
    for prefix, (_, roles) in groups.items():
        for role in roles:
            taught[role] |= {address for address, m in inner[prefix].items() if m == pins.get(prefix + role)}

    result: dict[str, Module | list[Module]] = {}
    asked = set()
    for prefix, (_, roles) in groups.items():
        own: Reading = {r: a for r in roles for a, m in inner[prefix].items() if m == pins.get(prefix + r)}
        roles = {role: shape for role, shape in roles.items() if role in own or prefix + role not in pins}
        shapes = {a: m.shape for a, m in inner[prefix].items() if a in own.values() or m not in pins.values()}
        found = readings(roles, shapes, clues, own)
        if len(found) > 1:
            lessons = {role: min(taught[role]) for role in roles if len(taught[role]) == 1}
            lessons = {r: a for r, a in lessons.items() if a in shapes and a not in own.values()}
            found = readings(roles, shapes, clues, lessons | own)
        if not found:
            raise Undecided(f"the --key-map leaves {prefix.rstrip('.') or 'the model'} with the wrong shapes")
        for role in roles:
            candidates = tuple(sorted({reading[role] for reading in found}))
            if len(candidates) == 1:
                result[prefix + role] = inner[prefix][candidates[0]]
            elif (role, candidates) not in asked:
                asked.add((role, candidates))
                result[prefix + role] = [inner[prefix][address] for address in candidates]
    return result


def _refusal(
    undecided: Undecided, key_map: Mapping[str, Any], given: Mapping[str, str], roles: Shapes, shapes: Shapes
) -> ReleaseError:
    """Writes the open questions to a new key map, after the answers that were given so far."""
    free = [name for name in sorted(shapes) if name not in given.values()]
    questions = undecided.questions or {
        role: [name for name in free if shapes[name] == shape] for role, shape in roles.items() if role not in given
    }
    draft = {**({IGNORE: key_map[IGNORE]} if IGNORE in key_map else {}), **given, **questions}
    with tempfile.NamedTemporaryFile("w", prefix="tsubu-key-map-", suffix=".json", delete=False) as file:
        json.dump(draft, file, indent=2)
    role, candidates = max(questions.items(), key=lambda question: len(question[1]) > 1)
    return ReleaseError(
        f"The DiT's tensors can't be bound without guessing: {undecided}. {role} could be {some(candidates)}. "
        f"Keep one name in each list of {file.name}, then pass that file with --key-map."
    )
