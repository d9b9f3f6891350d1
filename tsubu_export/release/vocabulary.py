"""What the words in a tensor's name say about its role. They only choose between roles of the same shape."""

import re
from dataclasses import dataclass
from functools import cache

type Address = tuple[str, ...]  # a module's name, split at the dots

WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
SKIP = r"(long)?skips?|skipproj|fuse\w*|fusions?|merges?"
STAGES = (
    r"in|inputs?|down|enc|encoders?|early|pre|first|front",
    r"mid|middle|bottleneck|cent(er|re|ral)|core|inner|bridge",
    r"out|outputs?|up|dec|decoders?|late|post|last|back",
)
# Words after which a number is a position. In any other name it may be an arbitrary label.
COUNTED = rf"(rms|layer)?norms?|ln|n|fc|lin(ear)?|layers?|dense|proj|[wl]|mlp|stages?|blocks?|{SKIP}"


@dataclass(frozen=True)
class Clues:
    """Each table maps words of a stored name to the roles that such a name can have."""

    branch: dict[str, str]  # read anywhere in the name
    part: dict[str, str]  # read in the last piece of the name that has any


_FEED_FORWARD = r"ffn?|mlp|feed ?forward|(swi)?glu"
_QUERY, _OUTPUT = r"w?q|qproj|toq|query|queries", r"w?o|oproj|out|outproj|output"

BLOCK = Clues(
    branch={
        r"cross\w*|xatt\w*|x att\w*|(m|mh|x)?ca|(attn|attention) 2|text|txt|context|ctx": "cross_attention",
        r"self\w*|(m|mh)?sa|(attn|attention) 1": "self_attention",
        r"attn|attention": "attention",
        _FEED_FORWARD: "feed_forward",
        SKIP: "skip_proj",
    },
    part={_QUERY: "query", "in|input": "query|qkv|input", _OUTPUT: "output", "w?qkv": "qkv", "w?kv": "key_value"},
)
ADAPTER = Clues(
    branch={
        r"(?<!post )(attn|att|attention)|self\w*|(m|mh)?sa|mha|^input (layer ?)?norm": "attention",
        rf"{_FEED_FORWARD}|post (attn|attention)": "feed_forward",
    },
    part={rf"{_QUERY}|qnorm|normq": "q_norm", r"k|key|keys|knorm|normk": "k_norm", "w?qkv": "qkv"},
)
TOP = Clues(
    branch={
        r"time\w*|t|temb": "time_conditioner",
        r"micro\w*|size|crop": "micro_conditioner",
        r"global|pool\w*": "global_mlp",
        r"text|txt|caption|context": "text_conditioner",
    },
    part={
        r"mod|modulation|ada ?ln": "modulation",
        r"head": "final_head",
        r"in|input": r"mlp\.0|projection|\.norm",
        r"out|output|final": r"mlp\.2|output_norm|final_",
    },
)


def address_of(name: str) -> Address:
    module = re.sub(r"\.(weight|scale|gamma|g)$|_weight$", "", name)
    return tuple(part for part in module.split(".") if part not in WRAPPERS)


@cache
def words(*parts: str) -> str:
    """("crossAttn2", "to_out") becomes "cross attn 2 . to out"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|\.", ".".join(parts))).lower()


def says(text: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", text))


def possible_roles(address: Address, roles: list[str], clues: Clues, trust_branch: bool) -> list[str]:
    """Those of `roles`, which all have the module's shape, that no word of its name rules out."""
    pieces = [[role for word, role in clues.part.items() if says(words(piece), word)] for piece in address]
    patterns = next(filter(None, reversed(pieces)), [])
    patterns += [role for word, role in clues.branch.items() if trust_branch and says(words(*address), word)]
    choices = [{role for role in roles if re.search(pattern, role)} for pattern in patterns]
    return [role for role in roles if all(role in choice for choice in choices if choice)]


def stage_named(address: Address) -> int | None:
    """0, 1 or 2 if a list's name says input, middle or output. The last such word counts."""
    named = [stage for word in words(*address).split() for stage, pattern in enumerate(STAGES) if says(word, pattern)]
    return named[-1] if named else None


def projection_kind(piece: str) -> str | None:
    kinds = {"kv": "w?kv|key value", "q": _QUERY, "k": "w?k|key", "v": "w?v|value"}
    return next((kind for kind, pattern in kinds.items() if says(words(piece), pattern)), None)


def numbering(address: Address) -> tuple[str, tuple[int, ...]]:
    """A name without the numbers that are positions, and those numbers: fc2 and mlp.2 have one, p2 has none."""
    position = re.compile(rf"(^|\. |\b(?:{COUNTED}) )(?P<number>\d+)")
    text = words(*address)
    numbers = tuple(int(match["number"]) for match in position.finditer(text))
    return " ".join(position.sub(r"\1", text).split()), numbers


def natural(address: Address) -> list[tuple[str, int]]:
    """A sort key under which blocks.2 comes before blocks.10."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d{0,18})", ".".join(address))]


def runs_backwards(first: Address, second: Address) -> bool:
    """Whether the names differ only in their positions, and put `second` before `first`."""
    (name, numbers), (other_name, other_numbers) = numbering(first), numbering(second)
    return name == other_name and numbers > other_numbers
