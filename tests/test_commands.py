"""The commands, run as a user runs them."""

import contextlib
import errno
import json
import logging
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import typer
from PIL import Image

from tests.helpers import SCRIPTS, command, release_arguments
from tsubu_runtime import Pipeline
from tsubu_runtime.cli import console
from tsubu_runtime.cli.run import app as run_app


@pytest.fixture
def run(tiny_bundle, tmp_path):
    return lambda *arguments: command("tsubu-run", "--engines", tiny_bundle, "--steps", 2, *arguments, cwd=tmp_path)


def test_run_saves_what_the_api_makes(run, tiny_bundle, tmp_path):
    options = ["--size", "160X96", "--seed", 0, "--cfg", 2.5, "--negative-prompt", "a sea", "--sampler", "euler"]
    result = run("../[bold]a fox 狐", *options, "--original-size", "900x300", "--crop-left", 7, "-n", 2, "-o", "絵 é")
    assert result.stdout.splitlines() == ["絵 é/bold-a-fox-0.png", "絵 é/bold-a-fox-1.png"]
    assert "on openvino" in result.stderr
    settings = {"width": 160, "height": 96, "guidance_scale": 2.5, "sampler": "euler", "num_inference_steps": 2}
    settings |= {"original_size": (300, 900), "crops_coords_top_left": (0, 7), "num_images_per_prompt": 2}
    with Pipeline(tiny_bundle) as pipe:
        wanted = pipe("../[bold]a fox 狐", "a sea", seed=0, **settings).images[1]
    found = Image.open(tmp_path / "絵 é/bold-a-fox-1.png")
    assert np.array_equal(found, wanted) and found.text["parameters"] == wanted.info["parameters"]


def test_runs_at_once_overwrite_nothing(tiny_bundle, tmp_path):
    (tmp_path / "fox.png").write_text("mine")
    line = [SCRIPTS / "tsubu-run", "a fox", "--engines", tiny_bundle, "--steps=2", "-n6", "-o", tmp_path / "fox.png"]
    assert [process.wait() for process in [subprocess.Popen(line) for _ in range(2)]] == [0, 0]
    assert (tmp_path / "fox.png").read_text() == "mine"
    assert len({Image.open(path).text["parameters"] for path in tmp_path.glob("fox-*.png")}) == 12
    records = [(tmp_path / name).read_text().splitlines() for name in ("fox.record.jsonl", "fox.record-2.jsonl")]
    for line in map(json.loads, records[0] + records[1]):
        assert f"Seed: {line['seed']}," in Image.open(tmp_path / line["file"]).text["parameters"]
    assert list(map(len, records)) == [6, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a prompt"),
        (["a", "--steps", "1"], "steps must be"),
        (["a", "--steps", "many"], "--steps"),
        (["a", "--threads", "0"], "threads must be"),
        (["a", "--engines", "~nobody-here"], "is not a bundle"),
        (["a", "--cfg", "nan"], "guidance scale"),
        (["a", "-n", "999999999999"], "number of images"),
        (["a", "--size", "500x500"], "choose from 128x128"),
        (["a", "--size", "big"], "WIDTHxHEIGHT"),
        (["a", "--backend", "metal"], "choose from auto"),
        (["a", "-o", "fox.jpg"], "writes PNG"),
        (["a", "-o", "/proc/pictures"], "can't write to"),
        (["a", "-o", "x" * 300 + ".png"], "can't write to"),
        (["a", "--engines", "nowhere"], "is not a bundle"),
        (["--prompts-file", "nothing.txt"], "can't read nothing.txt"),
    ],
)
def test_refusals_are_one_line_and_come_before_sampling(run, tmp_path, arguments, message):
    result = run(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0 and line.startswith("error: ") and message in line
    assert not list(tmp_path.rglob("*.png"))


def test_a_bad_line_stops_a_prompts_file_before_any_picture(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a fox\n\n" + "fox " * 200 + "\n" + "a" * 30_000)
    result = run("--prompts-file", "prompts.txt")
    assert (
        "line 3: the prompt is truncated" in result.stderr and "line 4: a prompt has 30000 characters" in result.stderr
    )
    assert result.returncode == 1 and not list(tmp_path.rglob("*.png"))


def test_far_down_a_prompts_file_a_bad_line_is_still_found_first(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\n" * 100_000 + "a" * 20_001)
    result = run("--prompts-file", "prompts.txt")
    assert "line 100001: a prompt has 20001 characters" in result.stderr and not list(tmp_path.rglob("*.png"))


def test_version_and_help():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert command("tsubu-run", "--version").stdout == f"tsubu {project['version']}\n"
    assert [option.name for option in typer.main.get_command(run_app).params if not option.help] == []


def test_a_terminal_gets_counts_whole_paths_and_a_last_line_after_ctrl_c(tiny_bundle, tmp_path):
    ours, theirs = pty.openpty()
    line = [SCRIPTS / "tsubu-run", "a", "--engines", tiny_bundle, "--steps=2", "--seed=0", "-n9000", "-o", "out"]
    environment = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "HOME": str(tmp_path), "TERM": "xterm"}
    default = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job would ignore it
    options = {"stdout": theirs, "stderr": theirs, "cwd": tmp_path, "env": environment, "preexec_fn": default}
    with subprocess.Popen(line, **options) as process, os.fdopen(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        while b"out/a-99.png" not in shown:
            shown += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # how a terminal ends
            while more := terminal.read(4096):
                shown += more
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode().replace("\x1b[2K", "\r"))
    lines = [line.split("\r")[-1] for line in text.split("\r\n")]
    assert re.search(r"[1-9]\d* of 9000 pictures \W*0:00", text)
    assert [line for line in lines if ".png" in line][:10] == [f"out/a-{seed}.png" for seed in range(10)]
    saved = len(list(tmp_path.glob("out/*.png")))
    assert process.returncode == 130 and lines[-2].startswith(f"interrupted: {saved} of 9000 pictures saved in ")


@pytest.mark.parametrize("name", ["tsubu-run", "tsubu-serve", "tsubu-export"])
def test_ctrl_c_at_the_first_slow_import_is_one_line(name):
    program = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
slow = ("numpy", "pydantic", "rich", "typer")
sys.addaudithook(lambda event, about: event == "import" and about[0] in slow and signal.raise_signal(signal.SIGINT))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", program, SCRIPTS / name, "-h"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")


def last_words(error, capsys):
    def fail(**_):
        raise error

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=r"^1$"):
        patch.setattr(logging.getLogger("tsubu"), "handlers", [])
        console.launch(fail)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_any_librarys_lack_of_memory_is_one_line_but_a_defect_is_not_hidden(capsys):
    torchs, wrapped = RuntimeError("DefaultCPUAllocator: can't allocate memory"), ImportError("no such model")
    wrapped.__cause__ = MemoryError()
    for error in (
        torchs,
        RuntimeError("could not create a primitive"),
        wrapped,
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
    ):
        assert last_words(error, capsys).endswith("too little memory; free some, or raise this process's limit")
    with pytest.raises(RuntimeError, match="a defect"):
        last_words(RuntimeError("a defect"), capsys)


def test_a_failure_of_the_system_has_a_place_and_a_remedy(capsys, tmp_path, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left", "a.bin")
    assert last_words(full, capsys) == "error: can't use a.bin: No space left; free some space"
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert "working folder has been deleted; `cd`" in last_words(OSError(errno.ENOENT, "No such file"), capsys)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_standard_output_is_named(unbuffered):
    with Path("/dev/full").open("w") as full:
        options = {"stdout": full, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONUNBUFFERED": unbuffered}}
        result = subprocess.run([SCRIPTS / "tsubu-run", "--version"], text=True, **options)
    assert result.returncode == 1 and re.fullmatch("error: can't write to standard output: .*; .*\n", result.stderr)


@pytest.mark.alone
@pytest.mark.parametrize("count", [4000, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_thousands_of_prompts_run_in_flat_memory(tiny_bundle, tmp_path, count):
    (tmp_path / "prompts.txt").write_text("".join(f"fox {number}\n" for number in range(count)))
    options = ["--steps=2", "--sampler=euler", "--cfg=1", "--seed=0", "--prompts-file=prompts.txt"]
    line = [SCRIPTS / "tsubu-run", "--engines", tiny_bundle, *options]
    with psutil.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        moments = (1500, count - 1000)
        memory = [process.memory_info().rss for number, _ in enumerate(process.stdout) if number in moments]
    assert process.wait() == 0 and memory[1] < 1.05 * memory[0]
    assert len(list(tmp_path.glob("outputs/*.png"))) == count
    assert (tmp_path / f"outputs/fox-{count - 1}-{count - 1}.png").exists()
    shutil.rmtree(tmp_path / "outputs")


def test_inspect_describes_a_bundle_and_a_release(tiny_bundle, tiny_release):
    bundle = json.loads(command("tsubu-export", "inspect", tiny_bundle, "--json").stdout)
    assert (
        bundle["buckets"][0] == "128x128" and bundle["targets"][0]["verified"] and not bundle["targets"][-1]["verified"]
    )
    assert "max_batch: 4" in command("tsubu-export", "inspect", tiny_bundle).stdout
    assert (
        "middle_blocks.1.cross_attention.query.weight" in command("tsubu-export", "inspect", tiny_release.source).stdout
    )


@pytest.mark.thorough
def test_bench_measures_the_same_pictures_as_the_reference(tiny_bundle):
    options = ["--steps=3", "--rounds=2", "--batch=2", "--negative", "--json"]
    result = command("tsubu-export", "bench", tiny_bundle, *options)
    assert result.returncode == 0, result.stderr
    results = {entry["contender"]: entry for entry in json.loads(result.stdout)["results"]}
    assert list(results) == ["pipeline", "tolerance 0", "tsubu-run", "card", "expert"]
    for entry in results.values():
        assert entry["psnr"] > 30 and entry["peak_bytes"] > 2**25 and {"step", "decoder"} <= entry["stages"].keys()


def test_the_runtime_imports_no_training_library(tiny_bundle):
    program = f"""
import sys, tsubu_runtime.cli.run
for backend in ("cpu", "openvino"):
    tsubu_runtime.Pipeline({str(tiny_bundle)!r}, backend)("a fox", num_inference_steps=2)
print(sorted(sys.modules.keys() & {{"torch", "transformers", "diffusers", "tsubu_export", "openvino_telemetry"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.thorough
def test_local_builds_and_runs_open_no_network_connection(tiny_release, tmp_path):
    """Traced in a network namespace, so that even a failure sends nothing."""
    isolate = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("strace") and shutil.which("unshare")) or subprocess.run([*isolate, "true"]).returncode:
        assert not os.environ.get("CI"), "CI needs strace and network namespaces"
        pytest.skip("needs strace and network namespaces")
    # Libraries keep quiet when they see CI, or an earlier opt-out.
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "LANG": "C.UTF-8"}

    def attempts(*line):
        trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", "trace.txt"]
        subprocess.run([*isolate, *trace, *line], env=environment, cwd=tmp_path, check=True)
        return [call for call in (tmp_path / "trace.txt").read_text().splitlines() if "AF_INET" in call]

    assert attempts(sys.executable, "-c", "import socket; socket.socket().connect_ex(('127.0.0.1', 9))")
    assert attempts(SCRIPTS / "tsubu-export", "build", *release_arguments(tiny_release)) == []
    for backend in ("cpu", "openvino"):
        assert attempts(SCRIPTS / "tsubu-run", "a fox", "--steps=2", "--backend", backend) == []
    assert not (tmp_path / "intel").exists(), "OpenVINO's telemetry left its identifier"
