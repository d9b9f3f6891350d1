"""Job files as people save them."""

import csv
import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsubu_runtime.cli.jobs.job_file import JobFile
from tsubu_runtime.cli.jobs.rows import Row
from tsubu_runtime.errors import RequestError

CLEAN = 'prompt,name,seed,size,cfg,Label\n"a fox, red",fox,7,160x96,4.5,x\ncafé 富士山,,,,,\n'
ROWS = [
    Row(0, "a fox, red", "fox", seed=7, size=(160, 96), cfg=4.5, others={"Label": "x"}),
    Row(0, "café 富士山", others={"Label": ""}),
]
JSONL = (
    '{"prompt": "a fox, red", "name": "fox", "seed": 7, "size": "160x96", "cfg": 4.5, "Label": "x"}\n'
    '{"prompt": "café 富士山", "seed": null, "Label": ""}\n'
)


def read(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [row._replace(number=0) for row in JobFile(folder / name)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a"),
        ("a.csv", CLEAN.replace("\n", "\r\r")),
        ("a.csv", CLEAN.replace("\n", ",,\n")),
        ("a.csv", '"Night" jobs\nPrompt\n,,,\n' + CLEAN + ",,,,,\n \n"),
        ("a.csv", CLEAN.replace("café", "\ufeffprompt,name,seed,size,cfg,Label\ncafé")),
        ("a.csv", "sep=;\nPROMPT;Name; Seed ;SIZE;CFG;Label\na fox, red;fox.png;7,0;160 X 96;4,5;x\ncafé 富士山\n"),
        ("a.tsv", "Label\tcfg\tsize\tseed\tname\tprompt\nx\t4.50\t160x96\t7.0\tfox\ta fox, red\n\t\t\t\t\tcafé 富士山"),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n \r\n").replace("prompt", "Prompt", 1)),
        ("a.ndjson", JSONL.replace("7", '"7"').replace("null", "NaN")),
    ],
)
def test_every_spelling_gives_the_clean_files_rows(tmp_path, name, text):
    assert read(tmp_path, name, text) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,seed\na,1\nprompt,seed,size\nc,3,128x128\n", "row 3: it has other headings than row 1"),
        ("a.csv", "prompt,label\na,x\nLabel,Prompt\ny,b\n", "row 3: it has other headings"),
        ("a.csv", "name,prompt,steps\na,fox,4\nTotal,2,4\n", "row 3: it looks like a row of totals"),
        ("a.json", '[\n{"prompt": "a fox"}\n]\n', "is a JSON array"),
    ],
)
def test_what_would_lose_or_invent_rows_is_refused(tmp_path, name, text, message):
    with pytest.raises(RequestError, match=message):
        read(tmp_path, name, text)


def test_a_header_may_return_in_another_case_and_a_cell_may_say_prompt(tmp_path):
    rows = read(tmp_path, "a.csv", "prompt,kind\na,prompt\nPROMPT,Kind\nb,x\n")
    assert [row.prompt for row in rows] == ["a", "b"]


def test_one_column_needs_no_quotes_for_any_delimiter(tmp_path):
    rows = read(tmp_path, "a.csv", 'prompt\na fox, red; small\n"a ""big"", blue whale"\n')
    assert [row.prompt for row in rows] == ["a fox, red; small", 'a "big", blue whale']


@pytest.mark.parametrize(
    ("text", "rows"),
    [(CLEAN, ROWS), ("Jobs\n" + CLEAN, ROWS), (JSONL, ROWS), ("{a}, b\nprompt", [Row(0, "{a}, b"), Row(0, "prompt")])],
)
def test_a_pipe_is_known_by_its_start(monkeypatch, text, rows):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    ours, theirs = os.pipe()
    os.write(theirs, text.encode())
    os.close(theirs)
    for path in ("-", f"/dev/fd/{ours}"):
        assert [row._replace(number=0) for row in JobFile(Path(path))] == rows
    os.close(ours)


def test_what_may_be_misread_gets_a_warning(tmp_path, caplog):
    assert len(read(tmp_path, "a.txt", CLEAN)) == 3 and "if it is CSV, name it .csv" in caplog.text
    caplog.clear()
    (tmp_path / "a.csv").write_text("prompt,Guidance Scale,stepz,label,tolerance\na,1,2,3")
    JobFile(tmp_path / "a.csv").warn_of_headings()
    assert re.findall(r"did you mean (\w+)", caplog.text) == ["cfg", "steps"] and "sets tolerance" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a fox\na hen\n", "no column named prompt"),
        ("a.csv", "prompt,seed\n,\n", "no prompts"),
        ("a.jsonl", "\n", "no prompts"),
        ("a.csv", "prompt,seed,Seed\n", "row 1: two columns are named 'seed'"),
        ("a.csv", 'Title\n\nprompt,seed\n"a\nfox",1\na hen, brown,2\n', "row 5: it has 3 cells under 2 headings"),
        ("a.csv", 'prompt,seed\na,1\n"a fox,1\nb,2\n', "row 3: a quote isn't closed"),
        ("a.csv", "prompt,seed\na,1.23457E+11\n", "row 2: seed: '1.23457E+11' is not a whole number"),
        ("a.csv", "prompt,seed\na,1.000\n", "row 2: seed"),
        ("a.csv", "prompt,seed\na,9007199254740994.0\n", "has been rounded"),
        ("a.csv", "prompt\na\n#REF!\n", "row 3: prompt: #REF! is a spreadsheet's error"),
        ("a.csv", "prompt,seed\ntotal,1\nTotal,1\n,\n", "row 3: it looks like a row of totals"),
        ("a.csv", "prompt,cfg\na,nan\n", "row 2: cfg: 'nan' is not a number"),
        ("a.csv", "prompt,size\n" + "a,\n" * 5000 + "a,512\n", "row 5002: size"),
        *[("a.csv", f"prompt,name\na,{name}\n", "row 2: name") for name in ("../a", "/a", "..", "a\\b", "é" * 101)],
        ("a.csv", "prompt\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04\0", "save it as CSV"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "a",}', "line 3: it is not JSON"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1: it is not JSON"),
        ("a.jsonl", '[{"prompt": "a"}]', "line 1: it is not a JSON object"),
        ("a.jsonl", '{"prompt": "a", "seed": true}', "line 1: seed is True"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: it has one key in two spellings"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_refusal_names_the_row_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(RequestError, match=f"{name}.*{re.escape(message)}"):
        read(tmp_path, name, text)


TEXTS = st.text("a é,;\t|\"'\n\\{狐", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(TEXTS, st.none() | st.integers(0, 2**64 - 1), st.floats(0, 100), TEXTS), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_writers_write_reads_back(tmp_path_factory, rows, delimiter, quoting):
    headings, folder = ("prompt", "seed", "cfg", "note"), tmp_path_factory.getbasetemp()
    csv.writer(stream := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([headings, *rows])
    lines = "\n".join(json.dumps(dict(zip(headings, row, strict=True))) for row in rows)
    wanted = [Row(0, prompt, seed=seed, cfg=cfg, others={"note": note}) for prompt, seed, cfg, note in rows]
    assert read(folder, "written.csv", stream.getvalue()) == read(folder, "written.jsonl", lines) == wanted
