"""Lists every way in which one group of modules, such as a block, can fill its roles."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import permutations, product

from tsubu_export.release.files import Shape
from tsubu_export.release.inventory import shared_length
from tsubu_export.release.vocabulary import Address, Clues, possible_roles, runs_backwards

type Assignment = dict[str, Address]  # role -> module

SEQUENCES = [
    ("attention_norm", "feed_forward_norm"),
    *(
        (f"{mlp}.0", f"{mlp}.2")
        for mlp in ("text_conditioner.global_mlp", "time_conditioner.mlp", "micro_conditioner.mlp")
    ),
]


def assignments(
    roles: Mapping[str, Shape], modules: Mapping[Address, Shape], clues: Clues, fixed: Assignment
) -> list[Assignment]:
    """The assignments that extend `fixed`. If the names contradict them all, those that the shapes allow."""
    rivals: dict[Shape, tuple[list[str], list[Address]]] = defaultdict(lambda: ([], []))
    for role in [role for role in roles if role not in fixed]:
        rivals[roles[role]][0].append(role)
    for address in [address for address in modules if address not in fixed.values()]:
        rivals[modules[address]][1].append(address)
    if any(len(names) != len(addresses) for names, addresses in rivals.values()):
        return []

    def enumerate_all(trust_branch: bool, clues: Clues) -> list[Assignment]:
        choices = []
        for names, addresses in rivals.values():
            allowed = {address: possible_roles(address, names, clues, trust_branch) for address in addresses}
            pairings = ([*zip(names, order, strict=True)] for order in permutations(addresses))
            choices.append([pairs for pairs in pairings if all(role in allowed[address] for role, address in pairs)])
        return [{**fixed, **dict(pair for pairs in choice for pair in pairs)} for choice in product(*choices)]

    # Where the words for branches contradict each other, the tree alone must say what belongs together.
    for trust_branch in (True, False):
        found = [option for option in enumerate_all(trust_branch, clues) if _in_sequence(option, fixed)]
        if len(found) > 1 or not trust_branch:
            found = [option for option in found if _keeps_branches(option, roles, fixed)]
        if found:
            return found
    return enumerate_all(False, Clues({}, {}))


def _in_sequence(option: Assignment, fixed: Assignment) -> bool:
    pairs = [(a, b) for a, b in SEQUENCES if a in option and a not in fixed and b not in fixed]
    return not any(runs_backwards(option[a], option[b]) for a, b in pairs)


def _keeps_branches(option: Assignment, roles: Mapping[str, Shape], fixed: Assignment) -> bool:
    """No module is nearer in the tree to another branch's projection than to one of its own branch."""
    branch = {role: _branch(role) for role in option}
    for role in option.keys() - fixed.keys():
        nearness: dict[bool, list[int]] = {True: [], False: []}
        for other in option:
            if other != role and len(roles[other]) > 1:
                nearness[branch[other] == branch[role]].append(shared_length([option[role], option[other]]))
        if branch[role] and nearness[True] and min(nearness[True]) < max(nearness[False], default=0):
            return False
    return True


@cache
def _branch(role: str) -> str | None:
    match = re.search(r"cross_attention|attention|feed_forward|global_mlp|time_conditioner|micro_conditioner", role)
    return match[0] if match else None
