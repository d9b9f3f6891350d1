"""Real TensorRT-RTX builds. They need no GPU."""

from dataclasses import replace

import onnx
import pytest

from tests.gpu.conftest import faking
from tsubu_export import engines
from tsubu_export.bundling.build import build
from tsubu_runtime import BackendError
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.manifest import STAGES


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
def test_every_stage_builds_and_a_rebuild_redoes_only_what_changed(options, precision):
    chosen = options(backend="tensorrt", precision=precision, gpu_arch="sm89")
    assert {f"Building the {stage} engine for sm89" for stage in STAGES} < set(phases(chosen))
    bundle = Bundle(chosen.out)
    target = bundle.manifest.targets[0]
    assert (target.backend, target.precision, target.verified_on) == ("tensorrt", precision, ())
    assert (target.engine.library, target.engine.gpu_arch) == ("TensorRT-RTX", "sm89")
    assert all(bundle.stage(target, stage).stat().st_size > 100_000 for stage in STAGES)
    assert phases(chosen) == []
    if precision == "bf16":
        fewer = replace(chosen, release=replace(chosen.release, buckets=((160, 96),)))
        assert phases(fewer) == [f"Building the {stage} engine for sm89" for stage in ("step", "decoder")]


def test_a_failed_build_says_what_tensorrt_said(tmp_path, capfd):
    ports = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 2]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Det", ["x"], ["y"])], "g", ports[:1], ports[1:])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "odd.onnx")
    with pytest.raises(BackendError, match=r"can't build odd\.onnx: .*Det"):
        engines.build_engine(tmp_path / "odd.onnx", tmp_path / "odd.plan", {}, engines.toolchain("sm89"))
    assert not (tmp_path / "odd.plan").exists() and capfd.readouterr() == ("", "")
