import json
import random
import tracemalloc
import unicodedata

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.merges import TabledTokenizer, take_apart
from tsubu_runtime.bundle.tokenizer import Tokenizer, tidy
from tsubu_runtime.cli.prompt_file import PromptFile
from tsubu_runtime.errors import RequestError


@pytest.fixture(scope="module")
def tokenizer(tiny_bundle):
    return Bundle(tiny_bundle).tokenizer


@settings(max_examples=300)
@given(st.text(max_size=150))
@example("un cafe\u0301\ttre\u0300s\r\nchaud\x07 富士山 हिमालय की ภูเขา 🦊\u200d🔥 <|endoftext|> fox")
@example("a\x0bb\x85c\u2028d\xa0e " * 40)
def test_ids_follow_the_card_through_transformers(tokenizer, models, text):
    spaced = [" " if c in "\r\n\t" else c for c in unicodedata.normalize("NFC", text)]
    clean = " ".join("".join(c for c in spaced if unicodedata.category(c) != "Cc").split())
    ids = models.tokenizer(clean, add_special_tokens=False)["input_ids"]
    prompt = tokenizer(text)
    assert prompt.ids == (*ids[:95], models.tokenizer.eos_token_id)
    assert prompt.dropped == max(len(ids) - 95, 0)


@pytest.mark.parametrize("text", ["x\u0345\U0001e08f", "x\u0345\u0897", "\U000105d2\u0307", "\U00016d67\U00016d67"])
def test_characters_after_unicode_14_are_neither_reordered_nor_composed(text):
    assert tidy(f"e\u0301{text}e\u0301") == f"\xe9{text}\xe9"


@pytest.fixture(scope="module", params=[{}, {"ignore_merges": True}], ids=["plain", "kept whole"])
def tabled(request):
    """A tokenizer whose merges compete for few letters, from its table and as the library loads it."""
    whole = tokenizers.Tokenizer(tokenizers.models.BPE())
    whole.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = "".join(random.Random(0).choices("aaaabbé ", k=5000))
    whole.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    whole.add_tokens(["<end>", "bab"])
    data = json.loads(whole.to_str())
    data["model"] |= request.param
    random.Random(0).shuffle(data["model"]["merges"])  # so that a merge can outrank those that make its parts
    definition = json.dumps(data).encode()
    return TabledTokenizer(take_apart(definition)), tokenizers.Tokenizer.from_buffer(definition)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", "aaaa", "b", "ab", "é", " ", "<end>", "?"]), max_size=40).map("".join))
def test_a_table_of_merges_gives_the_librarys_ids(tabled, text):
    ours, library = tabled
    assert ours.encode(text) == library.encode(text, add_special_tokens=False).ids


def test_a_large_tokenizer_comes_from_the_cache_the_second_time(tiny_bundle, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("tsubu_runtime.bundle.tokenizer._LEAST_BYTES", 0)
    manifest, text = Bundle(tiny_bundle).manifest, "It's a red fox, 富士山 <|endoftext|> in the snow"
    first, second = (Tokenizer(tiny_bundle / manifest.tokenizer, manifest.eos_id) for _ in range(2))
    assert isinstance(second._encode.__self__, TabledTokenizer)
    assert first(text) == second(text) == tokenizer(text)


def test_another_versions_table_of_merges_is_not_used(tiny_bundle, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("tsubu_runtime.bundle.tokenizer._LEAST_BYTES", 0)
    with monkeypatch.context() as other:
        other.setattr("tsubu_runtime.bundle.tokenizer.__version__", "0.0.0")
        other.setattr("tsubu_runtime.bundle.tokenizer.take_apart", lambda _: b"another layout")
        Bundle(tiny_bundle).tokenizer("a fox")
    assert Bundle(tiny_bundle).tokenizer("a fox") == tokenizer("a fox")


@pytest.mark.parametrize(
    "data",
    [
        "a fox\ncafé 富士山".encode(),
        "\ufeffa fox\r\n\r\n  café 富士山 \r\n".encode(),
        "\n \t\na fox\rcafe\u0301\xa0富士山\n\n\x1a".encode(),
        "a fox\n\ufeffcafé 富士山\n".encode(),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, data):
    (tmp_path / "prompts.txt").write_bytes(data)
    assert [tidy(text) for _, text in PromptFile(tmp_path / "prompts.txt")] == ["a fox", "café 富士山"]


@given(st.lists(st.text("a é\t\x1a\x85\xa0\u2028", max_size=6), max_size=6), st.sampled_from(["\n", "\r\n", "\r"]))
def test_prompts_are_counted_and_numbered_by_their_lines(tmp_path_factory, lines, end):
    path = tmp_path_factory.getbasetemp() / "numbered.txt"
    path.write_bytes(end.join([*lines, "a fox"]).encode())
    wanted = [(number, tidy(line)) for number, line in enumerate([*lines, "a fox"], 1) if tidy(line)]
    prompts = PromptFile(path)
    assert [(number, tidy(text)) for number, text in prompts] == wanted and len(prompts) == len(wanted)
    assert list(prompts.longer_than(3)) == [(number, text) for number, text in prompts if len(text) > 3]


def test_many_prompts_take_little_more_memory_than_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tsubu_runtime.cli.prompt_file.MAX_BYTES", 2**18)
    (tmp_path / "prompts.txt").write_bytes(b"a\n" * 2**17)
    tracemalloc.start()
    try:
        assert len(PromptFile(tmp_path / "prompts.txt")) == 2**17
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**18
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a fox".encode("utf-16"), "UTF-16"),
        (b"\n \n", "no prompts"),
    ],
)
def test_unreadable_prompt_files_are_named(tmp_path, data, cause):
    (tmp_path / "mine.txt").write_bytes(data)
    with pytest.raises(RequestError, match=f"mine.txt.*{cause}"):
        PromptFile(tmp_path / "mine.txt")
