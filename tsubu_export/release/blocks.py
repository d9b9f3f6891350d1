"""Finds a checkpoint's blocks by what they contain, and lists the orders in which they could run."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise, permutations

from tsubu_export.errors import ReleaseError
from tsubu_export.release.files import Shape
from tsubu_export.release.inventory import Module, shared_length
from tsubu_export.release.vocabulary import Address, natural, runs_backwards, stage_named


@dataclass(frozen=True)
class Block:
    address: Address
    modules: tuple[Module, ...]
    has_skip: bool = False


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
            address = members[0].address[: shared_length(m.address for m in members if m.shape != skip)]
            blocks.append(Block(address, tuple(members), len(members) > len(contents)))
            taken.update(members)
    return sorted(blocks, key=lambda block: natural(block.address))


def possible_orders(blocks: list[Block], sizes: tuple[int, ...]) -> list[list[Block]]:
    """`blocks` as runs of `sizes`, with the long skips last. There are several where the lists' names don't decide."""
    lists, numbers = _lists(blocks)
    if len(lists) > len(sizes):  # the blocks have labels, not numbers
        order = sorted(blocks, key=lambda block: block.has_skip)
        return [order, [order[1], order[0], *order[2:]]]
    stages = [stage for stage, size in enumerate(sizes) for _ in range(size)]
    fitting, named = [], []
    for names in permutations(lists):
        order = [block for name in names for block in lists[name]]
        starts = [0, *accumulate(len(lists[name]) for name in names)]
        spans, skips = list(zip(names, pairwise(starts), strict=True)), [block.has_skip for block in order]
        counted = all(_counts_up(name, numbers[name], start) for name, (start, _) in spans)
        if counted and set(starts) <= {0, *accumulate(sizes)} and skips == sorted(skips):
            fitting.append(order)
            agree = all(stage_named(name) in (None, *stages[start:end]) for name, (start, end) in spans)
            if agree and not any(runs_backwards(*pair) for pair in pairwise(names)):
                named.append(order)
    if not fitting:
        found = ", ".join(f"{len(members)} in {'.'.join(filter(None, name))}" for name, members in lists.items())
        bare = [b for members in lists.values() if members[-1].has_skip for b in members if not b.has_skip]
        lacking = f" ({'.'.join(bare[0].address)} has none)" if bare else ""
        raise ReleaseError(
            f"The DiT seems to have lost a block or a long skip: its blocks are {found}, not "
            f"{' + '.join(map(str, sizes))} numbered without gaps, with the long skips last{lacking}. "
            "Check that this is a whole snapshot."
        )
    return named or fitting


def _lists(blocks: list[Block]) -> tuple[dict[Address, list[Block]], dict[Address, list[int]]]:
    """Each list's blocks, and their numbers: the 3 of blocks.3, of blocks.3.0.block and of block3."""
    addresses = [block.address for block in blocks]
    while len({a[-1] for a in addresses}) == 1 and all(re.search(r"(^|\.)\d+\.", ".".join(a)) for a in addresses):
        addresses = [address[:-1] for address in addresses]
    lists, numbers = defaultdict(list), defaultdict(list)
    for block, (*parent, last) in zip(blocks, addresses, strict=True):
        stem = last.rstrip("0123456789")
        lists[*parent, stem].append(block)
        numbers[*parent, stem].append(int(last[len(stem) :][:9] or 0))
    return lists, numbers


def _counts_up(name: Address, numbers: list[int], position: int) -> bool:
    """A gap is a lost block. Lists may carry on each other's numbers, and names like block1 may start at 1."""
    starts = (0, position, 1) if name[-1] else (0, position)
    return numbers[0] in starts and all(second == first + 1 for first, second in pairwise(numbers))
