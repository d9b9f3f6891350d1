"""Installs outside the checkout. These download packages."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import command

ROOT = Path(__file__).parents[1]
PROMPT = "a blue square on a white background"


def pip(*arguments, python=sys.executable):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.thorough
def test_the_wheel_holds_the_servers_page(wheel):
    folder = "tsubu_runtime/serve/static/"
    held = {file.name for file in zipfile.Path(wheel, folder).iterdir()}
    assert held == {file.name for file in (ROOT / folder).iterdir()}


@pytest.mark.thorough
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_installed_copy_builds_and_runs_the_demo(origin, wheel, tmp_path):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip("install", "--no-deps", "--target", tmp_path / "site", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    elsewhere = {"cwd": tmp_path, "env": environment, "check": True}
    command(tmp_path / "site/bin/tsubu-export", "build", "--model", "demo", "--buckets", "128x128", **elsewhere)
    (note,) = tmp_path.glob("cache/tsubu/releases/*")
    assert str(tmp_path / "site") in note.read_text()
    saved = command(tmp_path / "site/bin/tsubu-run", PROMPT, **elsewhere).stdout.strip()
    assert ", Model: demo, " in Image.open(tmp_path / saved).text["parameters"]


@pytest.mark.thorough
def test_a_runtime_only_install_runs_a_bundle_from_elsewhere(wheel, demo_bundle, tmp_path):
    venv.create(tmp_path / "runtime", with_pip=True)
    scripts = tmp_path / "runtime/bin"
    pip("install", "--no-compile", f"{wheel}[cpu]", python=scripts / "python")
    assert "No module named 'torch'" in command(scripts / "python", "-c", "import torch").stderr
    for backend in ("openvino", "cpu"):
        arguments = ["--engines", demo_bundle, "--backend", backend, "-o", f"{backend}.png"]
        command(scripts / "tsubu-run", PROMPT, *arguments, cwd=tmp_path, check=True)
        assert Image.open(tmp_path / f"{backend}.png").size == (128, 128)
    assert command(scripts / "tsubu-export", "inspect", demo_bundle, cwd=tmp_path).returncode == 0
    assert "`export` extra" in command(scripts / "tsubu-export", "build", cwd=tmp_path).stderr
