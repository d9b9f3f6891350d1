"""Binds stored tensor names to the reference DiT's parameters, and says where the names leave a choice."""

import json
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tsubu_export.errors import ReleaseError
from tsubu_export.model.dit import DiTSpec
from tsubu_export.release import inventory, vocabulary
from tsubu_export.release.blocks import Block, find_blocks, possible_orders
from tsubu_export.release.files import open_tensors, read_shapes, some
from tsubu_export.release.inventory import Module, Shapes
from tsubu_export.release.matching import assignments

IGNORE = "ignore"  # the key map's one key that is not a role
LARGEST_CONSTANT = 128
type Candidates = dict[str, list[str]]  # role -> stored names, the likeliest first


@dataclass(frozen=True)
class Binding:
    spec: DiTSpec
    names: dict[str, str]  # role -> stored name; a guess for the open roles
    open_roles: Candidates
    ignored: dict[str, str]  # stored name -> reason
    key_map: Mapping[str, Any]

    def ask(self) -> str:
        """Writes the open questions to a new key map, and says how to answer them."""
        # Which block a role is in comes first: its other candidates depend on that.
        places = {role: names for role, names in self.open_roles.items() if "offset" in role and len(names) <= 3}
        draft = {**self.key_map, **(places or self.open_roles)}
        with tempfile.NamedTemporaryFile("w", prefix="tsubu-key-map-", suffix=".json", delete=False) as file:
            json.dump(draft, file, indent=2)
        role, names = next(iter(self.open_roles.items()))
        return f"{role} could be {some(names)}. Keep one name in each list of {file.name}, then pass it with --key-map."


def stored_constants(path: Path, boundary_mean: tuple[float, ...]) -> dict[str, str]:
    """The buffers that the card's formulas make redundant, with what each is."""
    small = [name for name, shape in read_shapes(path).items() if 0 < math.prod(shape) <= LARGEST_CONSTANT]
    with open_tensors(path) as file:
        meanings = {name: inventory.known_constant(name, file.get_tensor(name), boundary_mean) for name in small}
    return {name: meaning for name, meaning in meanings.items() if meaning and not name.endswith("bias")}


def left_out(stored: Shapes, key_map: Mapping[str, Any]) -> dict[str, str]:
    patterns = key_map.get(IGNORE, [])
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ReleaseError(f'"{IGNORE}" in the --key-map file must be a list of tensor names; * is a wildcard.')
    return {name: "listed in --key-map" for name in stored if any(fnmatchcase(name, p) for p in patterns)}


def bind_file(path: Path, text_width: int, boundary_mean: tuple[float, ...], key_map: Mapping[str, Any]) -> Binding:
    shapes, constants = read_shapes(path), stored_constants(path, boundary_mean)
    binding = bind({name: shape for name, shape in shapes.items() if name not in constants}, text_width, key_map)
    for name, meaning in constants.items():
        if meaning == "RoPE frequencies" and 4 * math.prod(shapes[name]) != binding.spec.head_size:
            raise ReleaseError(
                f"{name} in {path} is a RoPE table of another size than the model card's, so pictures would be wrong. "
                "Check that this is an EMA snapshot of the release."
            )
    return replace(binding, ignored=constants | binding.ignored)


def bind(stored: Shapes, text_width: int, key_map: Mapping[str, Any]) -> Binding:
    ignored = left_out(stored, key_map)
    shapes = inventory.fuse_adapter_projections(inventory.plain({n: s for n, s in stored.items() if n not in ignored}))
    spec = inventory.infer_spec(shapes, text_width)
    roles = inventory.role_shapes(spec)
    given = _given(key_map, roles, shapes)
    structure = {}
    if len(given) < len(roles):
        structure = _by_structure(spec, roles, shapes, given) or _traded(_by_structure(spec, roles, shapes, {}), given)
    found, provable = (structure, True) if structure else _by_shape(roles, shapes, given)
    found |= {role: [name] for role, name in given.items()}
    names = {role: found[role][0] for role in roles}
    _refuse_repeats(names)
    binding = Binding(spec, names, {role: found[role] for role in roles if len(found[role]) > 1}, ignored, key_map)
    if binding.open_roles and not provable:
        raise ReleaseError(
            f"The DiT's names give neither blocks nor an order: there are too many readings to try. {binding.ask()}"
        )
    return binding


def _traded(found: Candidates, given: Mapping[str, str]) -> Candidates:
    """For a key map that cuts across the blocks: a role that loses its tensor gets the one that was set free."""
    for role, name in given.items() if found else ():
        loser = next(other for other, names in found.items() if names[0] == name)
        for first, second in {(role, loser), (role.replace(".weight", ".bias"), loser.replace(".weight", ".bias"))}:
            if first in found and second in found:
                found[first], found[second] = found[second][:1], found[first][:1]
    return found


def _refuse_repeats(names: Mapping[str, str]) -> None:
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ReleaseError(f"With this --key-map, {some(twice)} would fill two roles. Give each tensor one role.")


def _given(key_map: Mapping[str, Any], roles: Shapes, shapes: Shapes) -> dict[str, str]:
    """The key map's answers. A list of several candidates is a question that is still open."""
    names: dict[str, str] = {}
    for role, value in key_map.items():
        name = value[0] if isinstance(value, list) and len(value) == 1 else value
        if role == IGNORE:
            continue
        if role not in roles:
            raise ReleaseError(f"--key-map: {role!r} is not a role, as final_head.weight is. Values are stored names.")
        if isinstance(name, list):
            continue
        if not isinstance(name, str) or name not in shapes:
            raise ReleaseError(f"--key-map: the weights have no tensor {name!r}, which is given for {role}.")
        if shapes[name] != roles[role]:
            raise ReleaseError(f"--key-map: {name} is {list(shapes[name])}, and {role} needs {list(roles[role])}.")
        names[role] = name
    _refuse_repeats(names)
    biases = {module.weight: module.bias for module in inventory.modules_of(shapes) if module.bias} if names else {}
    for role, name in names.items():
        bias = names.get(role.replace(".weight", ".bias"))
        if bias and biases.get(name, bias) != bias:
            raise ReleaseError(f"--key-map: {role} is {name}, whose bias is {biases[name]}, not {bias}.")
    return names


def _by_shape(roles: Shapes, shapes: Shapes, given: Mapping[str, str]) -> tuple[Candidates, bool]:
    """For names with no structure: each tensor that is left gets the next role of its shape.

    Also says whether that is more than a blind guess, as it is when the names count through the roles.
    """
    free = sorted(shapes.keys() - given.values(), key=lambda name: vocabulary.natural((name,)))
    wanted = [role for role in roles if role not in given]
    # As the model has them, or as a safetensors file does.
    fits = [order for order in (wanted, sorted(wanted)) if [*map(roles.get, order)] == [*map(shapes.get, free)]]
    queues = {shape: [name for name in free if shapes[name] == shape] for shape in set(roles.values())}
    found = {}
    for role in fits[0] if fits else wanted:
        found[role] = queue = queues[roles[role]]
        queues[roles[role]] = queue[1:] + queue[:1]
    return found, bool(fits) and not given


def _by_structure(spec: DiTSpec, role_shapes: Shapes, shapes: Shapes, given: Mapping[str, str]) -> Candidates:
    """Empty where the names don't group the tensors into modules and blocks, or the key map cuts across those."""
    roles = {".".join(role.address): role for role in inventory.modules_of(role_shapes)}
    modules = inventory.modules_of(shapes)
    owners = {name: module for module in modules for name in (module.weight, module.bias) if name}
    pins = {
        name: owners[given[tensor]]
        for name, role in roles.items()
        for tensor in (role.bias, role.weight)
        if tensor and tensor in given
    }

    def under(prefix: str) -> Shapes:
        return {name.removeprefix(prefix): role.shape for name, role in roles.items() if name.startswith(prefix)}

    sizes, skip = (spec.depth, spec.middle_depth, spec.depth), (spec.width, 2 * spec.width)
    blocks = find_blocks(modules, [*under("input_blocks.0.").values()], skip)
    adapter = find_blocks(modules, [*under("text_conditioner.blocks.0.").values()])
    if (len({m.address for m in modules}), len(blocks), len(adapter)) != (len(roles), sum(sizes), spec.adapter_depth):
        return {}
    inside = {module for block in blocks + adapter for module in block.modules}
    loose = [module for module in modules if module not in inside]
    found: dict[str, list[Module]] = {}
    if not any(block.has_skip for block in blocks):
        found |= _loose_skips([module for module in loose if module.shape == skip], spec.depth, pins)
        loose = [module for module in loose if module not in [first for first, *_ in found.values()]]

    stack = [role.removesuffix("modulation_offset") for role in role_shapes if role.endswith("offset")]
    adapter_stack = [f"text_conditioner.blocks.{index}." for index in range(len(adapter))]
    for clues, prefixes, orders in (
        (vocabulary.BLOCK, stack, possible_orders(blocks, sizes)),
        (vocabulary.ADAPTER, adapter_stack, possible_orders(adapter, (len(adapter),))),
        (vocabulary.TOP, [""], [[Block((), tuple(loose))]]),
    ):
        slots = {p: {r: s for r, s in under(p).items() if p + r not in found and "blocks." not in r} for p in prefixes}
        fillings = [filled for order in orders if (filled := _fill(slots, order, clues, pins))]
        if not fillings:
            return {}
        for role, candidates in fillings[0].items():
            # One tensor of each block stands for its place in the order.
            others = [filled[role][0] for filled in fillings if re.search("offset|text_conditioner.+qkv", role)]
            found[role] = list(dict.fromkeys(candidates + others))
    weights = {roles[role].weight: [module.weight for module in candidates] for role, candidates in found.items()}
    return weights | {str(roles[role].bias): [first.bias] for role, (first, *_) in found.items() if first.bias}


def _loose_skips(candidates: list[Module], depth: int, pins: Mapping[str, Module]) -> dict[str, list[Module]]:
    """Long skips outside their blocks, in the order of their numbers. The adapter's projection can have their shape."""
    families = {module: vocabulary.numbering(module.address)[0] for module in candidates}
    lengths = Counter(families.values())
    doubt = {m: (lengths[name] != depth, not vocabulary.says(name, vocabulary.SKIP)) for m, name in families.items()}
    ranked = sorted(set(candidates) - set(pins.values()), key=lambda m: (doubt[m], vocabulary.natural(m.address)))
    roles = [f"output_blocks.{index}.skip_proj" for index in range(depth)]
    unpinned = [role for role in roles if role not in pins]
    settled = sum(doubt[m] == doubt[ranked[0]] and not doubt[m][0] for m in ranked) == len(unpinned)
    found = {role: [ranked[at]] if settled else ranked[at:] + ranked[:at] for at, role in enumerate(unpinned)}
    return found | {role: [pins[role]] for role in roles if role in pins}


def _fill(
    slots: Mapping[str, Shapes], order: list[Block], clues: vocabulary.Clues, pins: Mapping[str, Module]
) -> dict[str, list[Module]]:
    """Each role's candidates, with the blocks in this order. Empty if that contradicts the key map."""
    inner = {
        prefix: {module.address[len(block.address) :]: module for module in block.modules}
        for prefix, block in zip(slots, order, strict=True)
    }
    fixed = {p: {r: a for r in slots[p] for a, m in inner[p].items() if m == pins.get(p + r)} for p in slots}
    answers: dict[str, set[vocabulary.Address]] = defaultdict(set)  # blocks are alike, so one answer serves them all
    for role, address in (pair for pairs in fixed.values() for pair in pairs.items()):
        answers[role].add(address)

    found = {}
    for prefix, roles in slots.items():
        options = assignments(roles, {a: m.shape for a, m in inner[prefix].items()}, clues, fixed[prefix])
        if not options or any(prefix + role in pins and role not in fixed[prefix] for role in roles):
            return {}
        agreement = [sum(address in answers[role] for role, address in option.items()) for option in options]
        options = [option for option, count in zip(options, agreement, strict=True) if count == max(agreement)]
        for role in roles:
            found[prefix + role] = [inner[prefix][address] for address in dict.fromkeys(o[role] for o in options)]
    return found
