"""Verification passes right bundles, and names the stage of a wrong one."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image

from scripts.random_release import write_random_release
from tests.helpers import SCRIPTS, command, poison
from tsubu_export import graphs
from tsubu_export.bundling import provenance
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.errors import ReleaseError, VerificationError
from tsubu_export.model import layers
from tsubu_export.reference import recipe
from tsubu_export.verify.cases import Cases
from tsubu_export.verify.compare import compare, judge
from tsubu_runtime.backends import backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling.probes import distance


def swap(first, second):
    first.weight, second.weight = second.weight, first.weight


FAULTS = {
    "swapped tensors": (
        "step",
        lambda m: swap(*(getattr(m.dit.middle_blocks[0].cross_attention, n) for n in ("query", "output"))),
    ),
    "a dropped bias in the DiT": ("step", lambda m: m.dit.output_blocks[1].skip_proj.bias.zero_()),
    "a dropped bias in the adapter": ("conditioner", lambda m: m.dit.text_conditioner.projection.bias.zero_()),
    "a dropped bias in the VAE": ("decoder", lambda m: m.vae.decoder.up_blocks[3].upsamplers[0].conv.bias.zero_()),
    "swapped encoder tensors": (
        "encoder",
        lambda m: swap(m.encoder.layers[1].mlp.gate_proj, m.encoder.layers[1].mlp.up_proj),
    ),
}


def export_with(monkeypatch, fault):
    """The graphs get faulty weights; the reference keeps the right ones."""
    real = graphs.make_graph

    def faulty(name, models, dialect):
        changed = copy.copy(models)
        changed.dit, changed.vae, changed.encoder = copy.deepcopy((models.dit, models.vae, models.encoder))
        fault(changed)
        return real(name, changed, dialect)

    monkeypatch.setattr(graphs, "make_graph", faulty)


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_export_is_caught_and_not_published(tiny_release, tmp_path, monkeypatch, name):
    stage, fault = FAULTS[name]
    export_with(monkeypatch, fault)
    with pytest.raises(VerificationError, match=f"the {stage} stage is wrong on openvino"):
        build(BuildOptions(tiny_release, tmp_path, "openvino", best_precision(), max_batch=1))
    assert not (tmp_path / "manifest.json").exists() and not list(tmp_path.glob("files/*"))


def best_precision():
    return backend_class("openvino").detect().precisions[0]


@pytest.mark.parametrize(
    ("function", "fault", "stage"),
    [
        ("rope_angles", lambda angles: angles.roll(angles.shape[-1] // 2, -1), "step"),
        ("rope_frequencies", torch.sqrt, "step"),
        ("time_frequencies", torch.sqrt, "conditioner"),
    ],
)
def test_the_graphs_dont_share_a_fault_of_the_reference(tiny_release, tmp_path, monkeypatch, function, fault, stage):
    real = getattr(layers, function)
    for module in [module for name, module in sys.modules.items() if name.startswith("tsubu_")]:
        if getattr(module, function, None) is real:  # as if its source had changed
            monkeypatch.setattr(module, function, lambda *arguments: fault(real(*arguments)))
    with pytest.raises(VerificationError, match=f"the {stage} stage is wrong"):
        build(BuildOptions(tiny_release, tmp_path, "openvino", best_precision(), max_batch=1))


@pytest.mark.parametrize("gain", [1, 1e5])
def test_an_fp16_overflow_is_caught_where_bf16_is_right(models, tmp_path, gain):
    """FP16 graphs on ONNX's reference evaluator, the only thing here that really computes in FP16."""
    loud = copy.copy(models)
    loud.dit = copy.deepcopy(models.dit)
    for parameter in loud.dit.middle_blocks[0].feed_forward.input.parameters():
        parameter.mul_(gain**0.5)
    graphs.make_graph("step", loud, graphs.Dialect("fp16")).save(tmp_path / "step.onnx")
    evaluator = ReferenceEvaluator(str(tmp_path / "step.onnx"))

    class Half:
        name, precision = "evaluator", "fp16"
        target = SimpleNamespace(stages={"step": SimpleNamespace(precision="fp16")})

        def run(self, _, inputs):
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    case = next(case for case in Cases(loud, [(128, 128)], 1).quick() if case.stage == "step")
    (finding,) = compare(case, Half())
    assert finding.limit < 0.1, "PyTorch's BF16 has the range"
    assert finding.passed == (gain == 1)
    assert gain == 1 or "the step stage is wrong on evaluator fp16: its residual" in str(finding)


@pytest.mark.parametrize(("error", "accepted"), [(0, True), (0.99e-4, True), (1.01e-4, False), (np.nan, False)])
def test_the_comparator_holds_each_item_to_the_limit(error, accepted):
    wanted = np.random.default_rng(0).normal(size=(3, 50)) * [[1e3], [1e-3], [0]]
    found = wanted * [[1], [1 + error], [1]]
    assert judge(wanted, found, 1e-4) == (pytest.approx(distance(found, wanted)), accepted)


@pytest.mark.parametrize("found", [None, np.zeros((1, 4)), np.zeros((2, 2, 2)), np.full((2, 4), 1e-20)])
def test_the_comparator_refuses_what_is_missing_misshapen_or_not_zero(found):
    assert judge(np.zeros((2, 4)), found, 1e-4) == (np.inf, False)


def test_the_manuals_polygraphy_command_runs(tiny_bundle, tmp_path):
    root = Path(__file__).parents[1]
    script = re.findall(r"```sh\n(.*?)```", (root / "docs/verification.md").read_text(), re.DOTALL)
    script = next(block for block in script if "polygraphy run" in block)
    script = script.replace("engines/demo", str(tiny_bundle)).replace("examples/", f"{root}/examples/")
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Passed: 1/1" in result.stdout, result.stdout + result.stderr


def test_auto_precision_falls_back_when_the_check_fails(tiny_release, tmp_path, monkeypatch, caplog):
    if best_precision() != "bf16":
        pytest.skip("this processor has no BF16")
    monkeypatch.setattr("tsubu_export.verify.cases.BF16_FACTOR", 0.01)
    assert build(BuildOptions(tiny_release, tmp_path, "openvino", max_batch=1)).targets[0].precision == "fp32"
    assert "not using openvino bf16" in caplog.text


@pytest.mark.thorough
def test_the_command_covers_every_stage_bucket_and_batch(tiny_bundle, tmp_path):
    result = command("tsubu-export", "verify", tiny_bundle, "--json", "--sheet", tmp_path / "sheet.png")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["passed"] and Image.open(report["sheet"]).height > 4 * 96
    for backend in ("openvino", "cpu"):
        seen = [(f["stage"], f["case"]) for f in report["findings"] if f["backend"] == backend]
        assert {stage for stage, _ in seen} == {*graphs.STAGES, "pipeline"}
        steps = " | ".join(case for stage, case in seen if stage == "step")
        for size in ("128x128", "160x96", "96x160"):
            assert ("decoder", size) in seen and f"{size}, batch 1," in steps and f"{size}, batch 4, 96 tokens" in steps


@pytest.mark.thorough
def test_the_command_fails_on_a_wrong_stage(bundle_copy):
    poison(bundle_copy, "decoder", "cpu")
    result = command("tsubu-export", "verify", bundle_copy, "--backend", "cpu")
    wrong = [line.split()[2] for line in result.stdout.splitlines() if "WRONG" in line]
    assert result.returncode == 1 and wrong == ["decoder", "pipeline"]
    assert "the decoder stage is wrong" in result.stderr.splitlines()[-1]


def test_a_changed_release_is_not_taken_for_the_reference(tiny_bundle, tmp_path):
    with pytest.raises(ReleaseError, match="changed after"):
        provenance.reopen(Bundle(tiny_bundle), source=str(write_random_release(tmp_path, "tiny", seed=3)))


def test_bf16_without_bf16_kernels_gives_the_same_tolerance(models, monkeypatch):
    latent = torch.randn(1, 32, 8, 8, generator=torch.Generator().manual_seed(0))
    fp32, native = models.decode(latent).numpy(), models.decode(latent, bf16=True).numpy()
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with recipe.bf16_on_any_processor():
        emulated = models.decode(latent, bf16=True).numpy()
    assert distance(emulated, fp32) == pytest.approx(distance(native, fp32), rel=0.2)
