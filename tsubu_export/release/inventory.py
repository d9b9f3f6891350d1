"""What a checkpoint holds, before any role is known: its architecture, its modules and its constants."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.model import layers
from tsubu_export.model.dit import DiT, DiTSpec
from tsubu_export.release.files import JOIN, Shape, some
from tsubu_export.release.vocabulary import Address, address_of, projection_kind

type Shapes = Mapping[str, Shape]
PATCH_KERNEL = (32, 2, 2)


@dataclass(frozen=True)
class Module:
    """A linear layer, the convolution, a norm's scale or a modulation offset."""

    address: Address
    shape: Shape
    weight: str
    bias: str | None


def plain(shapes: Shapes) -> dict[str, Shape]:
    """Drops axes of size 1, and flattens [9, d] offsets: neither changes the order of the values."""
    squeezed = {name: tuple(size for size in shape if size != 1) for name, shape in shapes.items()}
    return {name: (9 * shape[1],) if len(shape) == 2 and shape[0] == 9 else shape for name, shape in squeezed.items()}


@cache
def role_shapes(spec: DiTSpec) -> Shapes:
    with torch.device("meta"):
        return plain({role: tuple(tensor.shape) for role, tensor in DiT(spec).state_dict().items()})


def modules_of(shapes: Shapes) -> list[Module]:
    biases = {name: _bias_of(name, shapes) for name in shapes}
    weights = sorted(shapes.keys() - set(biases.values()))
    addresses = [address_of(name.partition(JOIN)[0]) for name in weights]
    start = shared_length(addresses)  # such as "ema.model"
    return [
        Module(address[start:], shapes[name], name, biases[name])
        for name, address in zip(weights, addresses, strict=True)
    ]


def shared_length(addresses: Iterable[Address]) -> int:
    same = [len(set(parts)) == 1 for parts in zip(*addresses, strict=False)]
    return [*same, False].index(False)


def _bias_of(name: str, shapes: Shapes) -> str | None:
    bias = JOIN.join(re.sub("weight$", "bias", part) for part in name.split(JOIN))
    if bias == name and "." in name:  # under other words, it is the only other tensor of its module
        parent = name.rpartition(".")[0]
        siblings = [other for other in shapes if other != name and other.rpartition(".")[0] == parent]
        bias = siblings[0] if len(siblings) == 1 else name
    return bias if len(shapes[name]) > 1 and shapes.get(bias) == shapes[name][:1] else None


def fuse_adapter_projections(shapes: Shapes) -> dict[str, Shape]:
    """The card doesn't say that the adapter's Q, K and V are fused. Separate ones become one entry, "q + k + v"."""
    fused, modules = dict(shapes), modules_of(shapes)
    families: dict[Address, dict[str, list[Module]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        if module.bias and module.address and (kind := projection_kind(module.address[-1])):
            families[module.address[:-1]][kind].append(module)
    for parent, kinds in families.items():
        order = ["q", "kv"] if "kv" in kinds else ["q", "k", "v"]
        if {kind: len(found) for kind, found in kinds.items()} != dict.fromkeys(order, 1):
            continue
        parts = [kinds[kind][0] for kind in order]
        width = parts[0].shape[0]
        has_norms = any(m.address[: len(parent)] == parent and math.prod(m.shape) <= width for m in modules)
        if has_norms and [part.shape for part in parts] == [(len(kind) * width, width) for kind in order]:
            for names in ([part.weight for part in parts], [str(part.bias) for part in parts]):
                fused = {name: shape for name, shape in fused.items() if name not in names}
                fused[JOIN.join(names)] = (3 * width, *shapes[names[0]][1:])
    return fused


def infer_spec(shapes: Shapes, text_width: int) -> DiTSpec:
    """The architecture, by counting shapes. Names play no part, and the count must come out exactly."""
    if lora := [name for name in shapes if re.search(r"(^|[._])lora([._]|$)", name, re.IGNORECASE)]:
        raise ReleaseError(
            f"The DiT's weights hold an unmerged LoRA ({some(lora, 1)}), and leaving it out would lose what it "
            "learnt. Merge it into a copy, as PEFT's merge_and_unload() does, or save it apart and pass it as --lora."
        )
    patches = [shape for shape in shapes.values() if shape[1:] == PATCH_KERNEL]
    if len(patches) != 1:
        raise _misfit(f"it has {len(patches)} patch embeddings of shape [d, 32, 2, 2] instead of one")
    d = patches[0][0]
    counts = Counter(shapes.values())
    biases = Counter(shape[0] for shape in counts.elements() if len(shape) > 1)
    vectors = Counter(shape[0] for shape in counts.elements() if len(shape) == 1) - biases
    blocks = vectors.pop(9 * d, 0)
    adapters = round((vectors.total() - 2) / 4)
    head = _commonest(vectors - Counter([text_width] + [d] * (2 * adapters + 1)))

    rows = Counter(shape[0] for shape in counts.elements() if shape[1:] == (d,) and shape[0] != d)
    rows -= Counter([9 * d, math.prod(PATCH_KERNEL)] + [2 * d] * (blocks + 1) + [3 * d] * (blocks + adapters))
    ffn = _commonest(rows) // 2
    adapter_ffn = (_commonest(rows - Counter([2 * ffn] * blocks)) or d) // 2  # at d / 2 it has no shape of its own
    depth = counts[d, 2 * d] - ([ffn] * blocks + [adapter_ffn] * adapters + [text_width, 256, 448]).count(2 * d)

    if min(head, ffn, adapter_ffn, adapters, depth) < 1 or blocks < 2 * depth or d % head or head % 4:
        raise _misfit(_odd_names(shapes) or "its shapes don't add up to the card's blocks, adapter and long skips")
    spec = DiTSpec(d, d // head, depth, blocks - 2 * depth, ffn, adapter_ffn, adapters, text_width)
    roles = role_shapes(spec)
    if Counter(roles.values()) != counts:
        raise _misfit(_odd_names(shapes) or _odd_shapes(shapes, roles))
    return spec


def _commonest(counts: Counter[int]) -> int:
    return counts.most_common(1)[0][0] if counts else 0


def _misfit(cause: str) -> ReleaseError:
    return ReleaseError(
        f"The DiT's weights don't fit the model card: {cause}. Check that this is an EMA snapshot of the release. "
        'Only a tensor that plays no part in its pictures may be listed under "ignore" in a --key-map file.'
    )


def _odd_names(shapes: Shapes) -> str:
    """Tensors that lack their partner, or that a block lacks while its neighbours have them."""
    for module in modules_of(shapes):
        if module.weight.endswith("bias"):
            return f"{module.weight} is the bias of no projection"
        if len(module.shape) > 1 and module.bias is None:
            return f"{module.weight} {list(module.shape)} is not a projection with a bias"
    lists: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in shapes:
        if match := re.fullmatch(r"(.*?blocks|.*?layers)\.(\d+)\.(.+)", name):
            lists[match[1]][match[2]].add(match[3])
    for prefix, members in lists.items():
        usual = Counter(inner for member in members.values() for inner in member)
        for index, member in members.items():
            if lacking := sorted(inner for inner in usual.keys() - member if usual[inner] == len(members) - 1):
                return f"{prefix}.{index} lacks {some(lacking)}, which its neighbours have"
    return ""


def _odd_shapes(shapes: Shapes, roles: Shapes) -> str:
    def excess(these: Shapes, those: Shapes) -> str:
        surplus = Counter(these.values()) - Counter(those.values())
        names = [m.weight for m in modules_of(these) if m.shape in surplus]
        names = [name for name in names if name not in those] or names
        names.sort(key=lambda name: bool(re.search(r"\d", name)))  # a block's tensors are the less likely fault
        return some(f"{name} {list(these[name])}" for name in names)

    faults = {"too many tensors like": excess(shapes, roles), "too few for roles like": excess(roles, shapes)}
    return "; ".join(f"{fault} {names}" for fault, names in faults.items() if names)


def known_constant(name: str, tensor: Tensor, boundary_mean: tuple[float, ...]) -> str | None:
    """What a stored buffer is, if its values prove that the card's formulas make it redundant."""
    if tensor.numel() == 1:
        counter = re.search(r"(^|\.)(n_averaged|num_updates|(optimization_|global_)?step|decay|initted)$", name)
        return "EMA bookkeeping" if counter else None
    octaves = 2.0 ** torch.arange(32)
    tables = [
        ("time frequencies", layers.time_frequencies()),
        ("time frequencies", 1000 * layers.time_frequencies()),
        ("size frequencies", octaves),
        ("size frequencies", math.pi * octaves),
        ("RoPE frequencies", layers.rope_frequencies(4 * tensor.numel())),
        *([("boundary mean", torch.tensor(boundary_mean))] if re.search("boundary|mean", name) else []),
    ]
    for meaning, table in tables:
        stored = table.to(tensor.dtype).float()  # FP16 overflows at the high octaves
        if len(table) == tensor.numel() and torch.allclose(tensor.flatten().float(), stored, rtol=2**-7, atol=1e-7):
            return meaning
    return None
