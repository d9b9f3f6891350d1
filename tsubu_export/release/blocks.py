"""Finds a checkpoint's blocks by what they contain, and puts them in the order in which they run."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise, permutations

from tsubu_export.reference.dit import DiTSpec
from tsubu_export.release.files import Shape, some
from tsubu_export.release.inventory import Module, shared_length
from tsubu_export.release.vocabulary import SKIP, Address, numbering, runs_backwards, says, stage_named, words

LISTS = ("input_blocks", "middle_blocks", "output_blocks")


class Undecided(Exception):
    """The names allow several readings, or none. `questions` has the candidates for the roles that would settle it."""

    def __init__(self, cause: str, questions: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(cause)
        self.questions = questions or {}


@dataclass(frozen=True)
class Block:
    address: Address
    modules: tuple[Module, ...]
    has_skip: bool = False

    @property
    def place(self) -> tuple[Address, int | None]:
        """Its list and its index there."""
        match = re.fullmatch(r"(.*?)(\d+)", self.address[-1])
        return ((*self.address[:-1], match[1]), int(match[2])) if match else (self.address, None)


def find_blocks(modules: list[Module], contents: list[Shape], skip: Shape | None = None) -> list[Block]:
    """The largest subtrees that hold exactly a block's shapes, with or without a long skip."""
    subtrees: dict[Address, list[Module]] = defaultdict(list)
    for module in modules:
        for end in range(1, len(module.address)):
            subtrees[module.address[:end]].append(module)
    wanted = (Counter(contents), Counter([*contents, skip]))
    blocks: list[Block] = []
    taken: set[Module] = set()
    for prefix in sorted(subtrees, key=len):
        members = subtrees[prefix]
        if members[0] not in taken and Counter(m.shape for m in members) in wanted:
            address = members[0].address[: shared_length(m.address for m in members)]
            indices = [end for end in range(len(prefix), len(address) + 1) if address[end - 1][-1:].isdigit()]
            blocks.append(Block(address[: max(indices, default=None)], tuple(members), len(members) > len(contents)))
            taken.update(members)
    return blocks


def order_adapter(blocks: list[Block], spec: DiTSpec) -> dict[str, Block]:
    lists = _lists(blocks, spec.adapter_depth, "text adapter")
    if len(lists) != 1 or not _counts_up(lists[0], 0):
        raise Undecided(f"the text adapter's blocks ({_names(blocks)}) are not one list numbered without gaps")
    return {f"text_conditioner.blocks.{index}": block for index, block in enumerate(lists[0])}


def order_blocks(blocks: list[Block], spec: DiTSpec, pins: Mapping[str, Module]) -> dict[str, Block]:
    """Input, middle and output blocks, from one list or several."""
    sizes = (spec.depth, spec.middle_depth, spec.depth)
    roles = [f"{name}.{index}" for name, size in zip(LISTS, sizes, strict=True) for index in range(size)]
    lists = _lists(blocks, len(roles), "DiT")
    orders = [order for order in permutations(lists) if _fits(order, sizes)] if len(lists) <= len(LISTS) else []
    if not orders:
        found = _names([members[0] for members in lists])
        raise Undecided(
            f"the block lists that begin at {found} are not {' + '.join(map(str, sizes))} blocks, numbered without "
            "gaps, with the long skips last"
        )
    readings = [dict(zip(roles, (block for members in order for block in members), strict=True)) for order in orders]
    pinned = [(role.split(".")[:2], module) for role, module in pins.items() if role.startswith(LISTS)]
    chosen = [r for r in readings if pinned and all(module in r[".".join(at)].modules for at, module in pinned)]
    if len(chosen) != 1:
        allowed = chosen or readings
        chosen = [r for r, order in zip(readings, orders, strict=True) if r in allowed and _named_so(order, sizes)]
    if len(chosen) == 1:
        return chosen[0]
    questions = {
        f"{role}.modulation_offset": sorted({_offset(reading[role]) for reading in chosen or readings})
        for role in roles
        if role.endswith(".0")
    }
    raise Undecided("the names don't say which block list is the input, the middle and the output", questions)


def find_skips(loose: list[Module], spec: DiTSpec, pins: Mapping[str, Module]) -> dict[str, Module]:
    """Long skips that are kept in a list of their own, in the order of the output blocks."""
    roles = [f"output_blocks.{index}.skip_proj" for index in range(spec.depth)]
    candidates = [module for module in loose if module.shape == (spec.width, 2 * spec.width)]
    lists: dict[str, list[Module]] = defaultdict(list)
    for module in sorted(candidates, key=lambda module: numbering(module.address)):
        lists[numbering(module.address)[0]].append(module)
    full = [members for members in lists.values() if len(members) == spec.depth]
    if len(full) > 1:
        full = [members for members in full if says(words(*members[0].address), SKIP)]
    questions = {f"{role}.weight": [module.weight for module in candidates] for role in roles if role not in pins}
    if not questions:
        return {}
    if len(full) != 1 or any(pins.get(role, module) != module for role, module in zip(roles, full[0], strict=True)):
        raise Undecided("the names don't say which long skip belongs to which output block", questions)
    return dict(zip(roles, full[0], strict=True))


def _lists(blocks: list[Block], expected: int, kind: str) -> list[list[Block]]:
    if len(blocks) != expected:
        raise Undecided(f"the shapes are those of {expected} {kind} blocks, but the names group only {len(blocks)}")
    lists: dict[Address, list[Block]] = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.place[1] or 0):
        lists[block.place[0]].append(block)
    return list(lists.values())


def _counts_up(members: list[Block], position: int) -> bool:
    """A gap is a lost block. Lists may carry on each other's numbers, and names like block1 may start at 1."""
    indices = [block.place[1] or 0 for block in members]
    starts = (0, position) if members[0].address[-1].isdigit() else (0, position, 1)
    return indices[0] in starts and all(b == a + 1 for a, b in pairwise(indices))


def _fits(order: tuple[list[Block], ...], sizes: tuple[int, int, int]) -> bool:
    starts = [0, *accumulate(map(len, order))]
    skips = [block.has_skip for members in order for block in members]
    return (
        set(starts) <= {0, *accumulate(sizes)}
        and all(map(_counts_up, order, starts))
        and (not any(skips) or skips == [False] * (sizes[0] + sizes[1]) + [True] * sizes[2])
    )


def _named_so(order: tuple[list[Block], ...], sizes: tuple[int, int, int]) -> bool:
    stages = [stage for stage, size in enumerate(sizes) for _ in range(size)]
    names = [members[0].place[0] for members in order]
    spans = pairwise([0, *accumulate(map(len, order))])
    return not any(runs_backwards(*pair) for pair in combinations(names, 2)) and all(
        stage_named(name) in (None, *stages[start:end]) for name, (start, end) in zip(names, spans, strict=True)
    )


def _offset(block: Block) -> str:
    return next(module.weight for module in block.modules if len(module.shape) == 1)


def _names(blocks: list[Block]) -> str:
    return some(".".join(block.address) for block in blocks)
