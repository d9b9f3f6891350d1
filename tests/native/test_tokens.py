"""Token ids against the Python runtime's."""

import functools
import itertools
import json
import random
import unicodedata

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers

from tests.native.support import SAMPLE, Driver
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.errors import BundleError

SCRIPTS = [
    *[(0x20, 0x7E), (0x61, 0x7A), (0x00, 0xFF), (0x100, 0x24F), (0x300, 0x36F), (0x370, 0x3FF), (0x400, 0x4FF)],
    *[(0x590, 0x5FF), (0x600, 0x6FF), (0x900, 0x97F), (0x980, 0x9FF), (0xB80, 0xBFF), (0xE00, 0xE7F), (0xF00, 0xFFF)],
    *[(0x1100, 0x11FF), (0x1E00, 0x1FFF), (0x2000, 0x206F), (0x2100, 0x218F), (0x3000, 0x30FF), (0x4E00, 0x4FFF)],
    *[(0xAC00, 0xD7A3), (0xF900, 0xFFFF), (0x11000, 0x11FFF), (0x1D400, 0x1D7FF), (0x1F300, 0x1FAFF)],
]
PIECES = [
    *["a photo of", "the red fox", "sitting", "An", " ", "  ", "\t", "\r\n", "\0", "\x1c", "\x85", "\xa0", "\u2028"],
    *["\u3000", "\u200b", "\u180e", "\ufeff", "'s", "'S", "'\u017f", "'\xdf", "'\ufb06", "'LL", "'Re", "12345", "..."],
    *[
        "e\u0301",
        "e\x01\u0301",
        "A\u030a",
        "\u212b",
        "\u1112\u1161\u11ab",
        "\U0001f469\u200d\U0001f52c",
        "नमस्ते",
        "สวัสดี",
    ],
    *[
        "<|endoftext|>",
        "<|im_end|>",
        "<think>",
        "<think>>",
        "<|endoftext",
        "<think>\u0338",
        "caf\xe9",
        "cafe\x02\u0301",
    ],
]


@functools.cache
def strings():
    draw = random.Random(0)

    def piece():
        if draw.random() < 0.5:
            return draw.choice(PIECES) + draw.choice(["", " "])
        low, high = draw.choice(SCRIPTS)
        return "".join(chr(draw.randint(low, high)) for _ in range(draw.randint(1, 6)))

    texts = ["".join(piece() for _ in range(draw.choice([1, 2, 4, 8, 30]))) for _ in range(3000)]
    return ["", *texts, "a" * 20_000, "the" * 6000, "\U0001f98a" * 20_000]


def serialised(tokenizer):
    return json.loads(tokenizer.backend_tokenizer.to_str())


@functools.cache
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def gpt2_with_merges_as_lines():
    data = serialised(gpt2())
    data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]
    return data


def qwen3_5_with_gpt2_vocabulary():
    model = serialised(gpt2())["model"]
    tokenizer = transformers.Qwen3_5Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    overlapping = [AddedToken(text, normalized=False) for text in ("<think>", "<think>>", "fox")]
    tokenizer.add_tokens([*overlapping, AddedToken("cafe\u0301", normalized=True)])
    return serialised(tokenizer)


def sample():
    return serialised(transformers.AutoTokenizer.from_pretrained(SAMPLE / "artifacts/qwen-truncated/tokenizer"))


def graft(copy, data):
    """The bundle with another tokenizer, and an embedding table long enough for it."""
    table = copy.manifest["embeddings"]
    table["shape"][0] = rows = 60_000
    table |= {"file": copy.write("zeros.bin", bytes(2 * rows * table["shape"][1])), "offset": 0}
    copy.write(copy.manifest["tokenizer"], json.dumps(data).encode())
    return copy.save()


def assert_same_ids(driver, tokenizer, texts):
    for text in texts:
        wanted = tokenizer(text)
        assert driver.tokenize(text) == (wanted.ids, wanted.dropped), ascii(text[:200])


def test_the_tiny_releases_tokenizer(native, tiny_bundle):
    assert_same_ids(native, Bundle(tiny_bundle).tokenizer, strings())


@pytest.mark.parametrize("make", [sample, gpt2_with_merges_as_lines, qwen3_5_with_gpt2_vocabulary])
def test_other_tokenizers(driver, copy, make):
    bundle = graft(copy, make())
    driver.open(bundle)
    assert_same_ids(driver, Bundle(bundle).tokenizer, strings())


@settings(max_examples=200)
@given(text=st.text())
def test_any_text(native, cpu_pipe, text):
    assert_same_ids(native, cpu_pipe.plan.tokenize, [text])


def test_every_character_has_pythons_class_and_normal_form(copy):
    # With these merges, the number of tokens tells whether a character joins a letter, joins punctuation,
    # and moves in front of U+0345: in the first NFC or, once the control character is gone, in the tokenizer's.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, byte) for first in "q!" for byte in alphabet] + [("x", "\xcd")]
    vocab = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    bundle = graft(copy, serialised(transformers.Qwen3_5Tokenizer(vocab=vocab, merges=merges)))
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2A600, 0x34000), *range(0xE0000, 0xE0200)]
    cases = [f"q{c} !{c} !{c} x\u0345{c} x\u0345\x01{c} " for c in map(chr, codes)]
    with Driver("release") as driver:
        driver.open(bundle)
        texts = map("".join, itertools.batched(cases, 256))
        assert_same_ids(driver, Bundle(bundle).tokenizer, texts)


def test_the_same_characters_compose(native, cpu_pipe):
    characters = map(chr, range(0x20000))
    apart = [unicodedata.normalize("NFD", c) for c in characters if not unicodedata.is_normalized("NFD", c)]
    assert_same_ids(native, cpu_pipe.plan.tokenize, map(" ".join, itertools.batched(apart, 6)))


def split(data):
    return data["pre_tokenizer"]["pretokenizers"][0]


CHANGES = {
    "normalizer": lambda data: data.update(normalizer={"type": "NFKC"}),
    "truncation": lambda data: data.update(truncation={"max_length": 8}),
    '"Unigram"': lambda data: data["model"].update(type="Unigram"),
    "dropout": lambda data: data["model"].update(dropout=0.1),
    "unk_token": lambda data: data["model"].update(unk_token="a"),
    "end_of_word_suffix": lambda data: data["model"].update(end_of_word_suffix="</w>"),
    "ignore_merges": lambda data: data["model"].update(ignore_merges=True),
    '"Whitespace"': lambda data: data.update(pre_tokenizer={"type": "Whitespace"}),
    "add_prefix_space": lambda data: data["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
    "behavior": lambda data: split(data).update(behavior="Removed"),
    "pattern = ": lambda data: split(data).update(pattern={"Regex": r"^\h+"}),
    "pattern: ICU": lambda data: split(data).update(pattern={"Regex": "(a"}),
    "lstrip": lambda data: data["added_tokens"][0].update(lstrip=True),
    "must not be empty": lambda data: data["added_tokens"][0].update(content=""),
    "added_tokens.0.id": lambda data: data["added_tokens"][0].update(id=10**6),
    "no row in the embedding table": lambda data: data["model"]["vocab"].update(a=10**6),
    "the vocabulary lacks": lambda data: data["model"]["merges"].append(["no such", "token"]),
    "not a pair": lambda data: data["model"]["merges"].append("ab"),
}


@pytest.mark.parametrize("words", CHANGES)
def test_what_is_not_implemented_is_refused(driver, copy, words):
    data = json.loads((copy.folder / copy.manifest["tokenizer"]).read_text())
    CHANGES[words](data)
    copy.write(copy.manifest["tokenizer"], json.dumps(data).encode())
    with pytest.raises(BundleError, match=words):
        driver.open(copy.save())
