import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.gpu.conftest import faking
from tsubu_export.cli import diagnosis
from tsubu_export.cli.app import app
from tsubu_runtime.backends import libraries


def test_doctor_runs_without_torch():
    code = "import sys; sys.modules.update(torch=None, polygraphy=None); from tsubu_export.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "doctor", "--json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert report["backends"]["cpu"]["precisions"] == ["fp32"]
    assert sorted([*report["backends"], *report["unavailable"]]) == ["cpu", "cuda", "openvino", "tensorrt"]
    assert done.returncode == bool(report["problems"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("onnxruntime onnxruntime-extensions openvino", None),
        ("onnxruntime-gpu nvidia-cudnn-cu13 tensorrt-rtx-cu13-libs tensorrt-cu13-libs", None),
        ("onnxruntime onnxruntime-gpu", "onnxruntime and onnxruntime-gpu overwrite"),
        ("onnxruntime-gpu nvidia-cudnn-cu12", "built for CUDA 13, but its cuDNN is nvidia-cudnn-cu12"),
        ("onnxruntime-gpu nvidia-cudnn-cu12 nvidia-cudnn-cu13", "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 overwrite"),
        ("tensorrt-cu12-libs tensorrt-cu13-libs", "tensorrt-cu12-libs and tensorrt-cu13-libs overwrite"),
    ],
)
def test_package_clashes(names, cause):
    with faking("cuda"):
        problems = list(diagnosis.clashes(dict.fromkeys(names.split(), "1.0")))
    assert [cause in p.cause and "pip uninstall" in p.remedy for p in problems] == [True] * bool(cause)


def test_a_card_that_no_back_end_can_use_is_a_problem(rtx, monkeypatch):
    monkeypatch.setattr(libraries, "packages", lambda: {"onnxruntime": "1.32.0"})
    with faking("cuda") as fake:
        fake.driver.arch = 90
        working = CliRunner().invoke(app, ["doctor"])
        fake.library.get_available_providers = lambda: ["CPUExecutionProvider"]
        broken = CliRunner().invoke(app, ["doctor"])
    assert working.exit_code == 0 and "Fake GPU (sm90), with a driver for CUDA 13.0" in working.output
    assert broken.exit_code == 1 and "no back end can use the Fake GPU" in broken.output
    assert "install tsubu's `gpu` extra" in broken.output and "not sm90" in broken.output


def test_an_old_driver_is_named(rtx):
    with faking("cuda") as fake:
        fake.driver.version = 12080
        reasons = diagnosis.diagnose().unavailable
    assert all("stops at 12.8; update the NVIDIA driver" in reasons[name] for name in ("tensorrt", "cuda"))
