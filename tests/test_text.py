import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import RequestError
from tsubu_runtime.prompt_file import read_prompts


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
    assert [text for _, text in read_prompts(tmp_path / "prompts.txt")] == ["a fox", "café 富士山"]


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
        read_prompts(tmp_path / "mine.txt")
