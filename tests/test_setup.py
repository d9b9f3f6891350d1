"""Which Python `scripts/setup` takes, among stand-ins that give their version and make a .venv with a logging pip."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """#!/bin/sh
case "$*" in
  *version_info*) echo {version} ;;
  *executable*) echo "$0" ;;
  "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp pip .venv/bin/pip ;;
esac
"""
PIP = """#!/bin/sh
if [ "$1" = show ]; then [ -e "installed-$3" ]; else echo "$*" >> pip.log; fi
"""


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def setup(tmp_path):
    program(tmp_path / "scripts/setup", (ROOT / "scripts/setup").read_text())
    program(tmp_path / "pip", PIP)
    (tmp_path / ".python-version").write_text("3.14\n")
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "cp", "dirname", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))

    def run(pythons, *arguments, **environment):
        for name, version in pythons.items():
            program(tools / name, PYTHON.format(version=version))
        command = [tmp_path / "scripts/setup", *arguments]
        return subprocess.run(command, env={"PATH": str(tools), **environment}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("pythons", "environment", "wanted"),
    [
        ({"python3": "3.15", "python3.14": "3.14", "python3.12": "3.12"}, {}, "3.14"),
        ({"python3": "3.12", "python3.13": "3.13"}, {}, "3.12"),
        ({"python3": "3.15", "python3.13": "3.13", "python3.12": "3.12"}, {}, "3.13"),
        ({"python3.14": "3.14", "mine": "3.12"}, {"PYTHON": "mine"}, "3.12"),
    ],
)
def test_it_takes_a_python_that_the_libraries_have_builds_for(setup, tmp_path, pythons, environment, wanted):
    assert setup(pythons, **environment).returncode == 0
    assert (tmp_path / ".venv/bin/python").read_text() == PYTHON.format(version=wanted)
    assert (tmp_path / "pip.log").read_text().endswith("--editable .[export,cpu]\n")


def test_it_reaches_a_version_that_pyenv_has_not_chosen(setup, tmp_path):
    program(real := tmp_path / "versions/python", PYTHON.format(version="3.13"))
    program(tmp_path / "bin/python3.13", f'#!/bin/sh\n[ "$PYENV_VERSION" = 3.13 ] && exec {real} "$@"')
    assert setup({"python3": "3.15"}).returncode == 0
    assert (tmp_path / ".venv/bin/python").read_text() == real.read_text()


@pytest.mark.parametrize(
    ("pythons", "environment", "remedy"),
    [
        ({"python3": "3.15"}, {}, "uv python install 3.14"),
        ({"python3": "3.9"}, {}, "uv python install 3.14"),
        ({"python3": "3.15", "python3.14": "3.14"}, {"PYTHON": "python3"}, "unset PYTHON"),
        ({"python3.14": "3.14"}, {"PYTHON": "absent"}, "unset PYTHON"),
    ],
)
def test_without_one_it_says_what_to_do(setup, tmp_path, pythons, environment, remedy):
    result = setup(pythons, **environment)
    assert result.returncode == 1 and "3.12 to 3.14" in result.stderr and remedy in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("version", "environment", "cause"),
    [("3.11", {}, "has 3.11"), ("3.15", {}, "has 3.15"), (None, {}, "gone"), ("3.12", {"PYTHON": "python3"}, "3.12")],
)
def test_an_unfit_environment_is_refused_and_kept(setup, tmp_path, version, environment, cause):
    program(tmp_path / ".venv/bin/pip", PIP)
    if version:
        program(tmp_path / ".venv/bin/python", PYTHON.format(version=version))
    result = setup({"python3": "3.14"}, **environment)
    assert result.returncode == 1 and cause in result.stderr and "rm -rf .venv" in result.stderr
    assert (tmp_path / ".venv/bin/pip").exists() and not (tmp_path / "pip.log").exists()


@pytest.mark.parametrize(
    ("present", "extras", "removed"),
    [("onnxruntime", "gpu,rtx", True), ("onnxruntime-gpu", "serve,cpu", True), ("onnxruntime", "cpu", False)],
)
def test_one_onnx_runtime_makes_way_for_the_other_and_running_needs_no_torch(setup, tmp_path, present, extras, removed):
    (tmp_path / f"installed-{present}").touch()
    assert setup({"python3": "3.14"}, extras).returncode == 0
    log = (tmp_path / "pip.log").read_text()
    assert log.startswith("uninstall") == removed and "torch" not in log
