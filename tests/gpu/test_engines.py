"""Real TensorRT-RTX builds. They need no GPU."""

import signal
from dataclasses import replace

import onnx
import pytest

from tests.gpu.conftest import faking
from tsubu_export.bundling import engines
from tsubu_export.bundling.build import build
from tsubu_export.graphs import SAMPLER_STAGES, STAGES
from tsubu_runtime import BackendError
from tsubu_runtime.backends import libraries
from tsubu_runtime.bundle.folder import Bundle


@pytest.fixture(autouse=True)
def no_gpu(rtx):
    with faking("cuda") as fake:
        fake.driver.arch = None
        yield


def phases(options):
    said = []
    build(options, said.append)
    return [phase for phase in said if phase.startswith(("Exporting", "Building"))]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.thorough
def test_every_stage_builds_and_a_rebuild_redoes_only_what_changed(options, precision):
    chosen = options(backend="tensorrt", precision=precision, gpu_arch="sm89")
    assert {f"Building the {stage} engine for sm89" for stage in STAGES} < set(phases(chosen))
    bundle = Bundle(chosen.out)
    target = bundle.manifest.targets[0]
    assert (target.backend, target.precision, target.verified_on) == ("tensorrt", precision, ())
    assert (target.engine.library, target.engine.gpu_arch) == ("TensorRT-RTX", "sm89")
    assert all(bundle.stage(target, stage).stat().st_size > 100_000 for stage in STAGES if stage not in SAMPLER_STAGES)
    assert phases(chosen) == []
    if precision == "bf16":
        fewer = replace(chosen, release=replace(chosen.release, buckets=((160, 96),)))
        shaped = ("start", "step", "update", "decoder", "vae_encoder")
        assert phases(fewer) == [f"Building the {stage} engine for sm89" for stage in shaped]


def test_a_failed_build_says_what_tensorrt_said(tmp_path, capfd):
    ports = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 2]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Det", ["x"], ["y"])], "g", ports[:1], ports[1:])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "odd.onnx")
    with pytest.raises(BackendError, match=r"can't build odd\.onnx: .*Det"):
        engines.build_engine(tmp_path / "odd.onnx", tmp_path / "odd.plan", {}, engines.toolchain("sm89"))
    assert not (tmp_path / "odd.plan").exists() and capfd.readouterr() == ("", "")


def test_ctrl_c_in_tensorrts_logger_stops_the_build(rtx_bundle, tmp_path, monkeypatch):
    logger, lines = engines.error_logger(libraries.tensorrt()), []

    def log(self, severity, message):
        if not lines:
            lines.append(message)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(type(logger), "log", log)
    bundle = Bundle(rtx_bundle)
    axes = engines.axis_ranges("step", [(128, 128)], bundle.manifest.limits)
    graph, plan = bundle.stage(bundle.manifest.targets[1], "step"), tmp_path / "step.plan"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engines.build_engine(graph, plan, axes, engines.toolchain("sm89"))
    finally:
        signal.signal(signal.SIGINT, before)
    assert not plan.exists(), "it ran to the end"
