"""Eight-bit builds: their kernels, their two gates, and what becomes of their targets."""

import os
import platform
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tests.helpers import OWN_PROMPTS, QUICK, command, edit_manifest, release_arguments, renew_checksum, stage_files
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.bundling.keeping import merge
from tsubu_export.bundling.pack import pack
from tsubu_export.bundling.targets import choices
from tsubu_export.cli.app import app
from tsubu_export.errors import BuildError
from tsubu_export.quantisation.layers import Embedding
from tsubu_export.verify.cases import Cases
from tsubu_export.verify.pictures import psnr, rms
from tsubu_export.verify.run import verify
from tsubu_runtime import BackendError, BundleError, Pipeline
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.openvino import OpenVino
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling.selection import find_target

AVX2 = {"OV_CPU_MAX_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86's kernels")


@pytest.fixture
def options(tiny_release, int8_bundle, tmp_path):
    """To build over a copy."""
    out = shutil.copytree(int8_bundle, tmp_path / "bundle")
    return BuildOptions(tiny_release, out, "openvino", "int8", max_batch=4, calibration_prompts=OWN_PROMPTS)


@pytest.fixture(scope="module")
def pipe(int8_bundle):
    with Pipeline(int8_bundle) as opened:
        yield opened


def quantised_products(path):
    graph = onnx.load(path, load_external_data=False).graph
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [node for node in graph.node if node.op_type in ("MatMul", "Conv") and node.input[1] in restored]


def test_the_bundle_runs_in_eight_bits_at_the_cost_that_it_states(pipe, cpu_pipe):
    assert (pipe.backend, pipe.precision, pipe.cost.simulated) == ("openvino", "int8", False)
    prompts = list(pipe.manifest.targets[0].eight_bits.held_out)
    found, wanted = (each(prompts, seed=100, output_type="np").images for each in (pipe, cpu_pipe))
    assert np.median([psnr(rms(*pair)) for pair in zip(found, wanted, strict=True)]) == pytest.approx(
        pipe.cost.psnr, abs=1
    )


def test_no_file_holds_a_prompt_of_the_users(int8_bundle):
    assert not [path for path in int8_bundle.rglob("*") if path.is_file() and b"confidential" in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.txt", b"\xef\xbb\xbfa fox, red\r\n\r\na hen\r\n"),
        ("mine.csv", b'name,prompt,seed\r\none,"a fox, red",1\r\ntwo,a hen,2\r\n'),
        ("mine.jsonl", b'{"prompt": "a fox, red", "seed": 1}\n{"prompt": "a hen"}\n'),
    ],
)
def test_any_job_file_gives_calibration_prompts(tmp_path, monkeypatch, name, data):
    def stop(options, _):
        raise BuildError(list(options.calibration_prompts))

    (tmp_path / name).write_bytes(data)
    monkeypatch.setattr("tsubu_export.bundling.build.build", stop)
    done = CliRunner().invoke(app, ["build", "--precision=int8", f"--calibration-prompts={tmp_path / name}"])
    assert done.exception.args == (["a fox, red", "a hen"],)


def test_auto_never_takes_eight_bits():
    assert not {choice.precision for choice in choices("auto", "auto", None)} & {"int8", "fp8"}


@on_x86
@pytest.mark.parametrize("stage", ["encoder", "step", "decoder"])
def test_openvino_keeps_every_quantised_weight_in_eight_bits(int8_bundle, stage):
    path = stage_files(int8_bundle, stage, "openvino")[0]
    onnx.checker.check_model(path, full_check=True)
    compiled = libraries.openvino().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    nodes = compiled.get_runtime_model().get_ops()
    products = [node for node in nodes if re.match("FullyConnected|Convolution", node.rt_info["layerType"].astype(str))]
    types = [[node.get_input_element_type(port).get_type_name() for port in (0, 1)] for node in products]
    inputs = [x for x, weight in types if weight == "i8"]
    assert len(inputs) == len(quantised_products(path)) > 0
    assert stage == "encoder" or set(inputs) == {"u8"}


@on_x86
@pytest.mark.thorough
def test_a_build_for_plain_avx2_passes_both_gates_there(tiny_release, int8_bundle, tmp_path):
    out = shutil.copytree(int8_bundle, tmp_path / "bundle")
    arguments = [*release_arguments(tiny_release), "--backend=openvino", "--precision=int8", "--max-batch=4"]
    built = command("tsubu-export", "build", *arguments, "--out", out, env=os.environ | AVX2)
    assert built.returncode == 0, built.stderr
    assert {node.op_type for node in quantised_products(stage_files(out, "step", "openvino")[0])} == {"Conv"}


def test_spared_layers_keep_their_floats(int8_bundle, models):
    spared = Bundle(int8_bundle).manifest.targets[0].eight_bits.spared["decoder"]
    products = quantised_products(stage_files(int8_bundle, "decoder", "openvino")[0])
    all_of_them = {name for name, _ in models.vae.named_modules() if re.fullmatch(r"decoder\..*\.conv[12]", name)}
    assert {node.name.removeprefix("Conv/") for node in products} == all_of_them - set(spared)


def test_the_host_reads_the_embeddings_that_were_simulated(int8_bundle, models):
    bundle, ids = Bundle(int8_bundle), [0, 5, 999]
    found = bundle.embeddings(bundle.manifest.targets[0].eight_bits.embeddings)(ids)
    assert np.array_equal(found, Embedding(models.encoder.embed_tokens)(ids))
    exact = models.embed(ids).numpy()
    assert (np.abs(found - exact) <= np.abs(exact).max(1, keepdims=True) / 253).all()


@pytest.mark.parametrize("stage", ["encoder", "decoder", pytest.param("step", marks=pytest.mark.thorough)])
def test_a_stage_that_differs_from_the_simulation_is_refused(options, stage):
    path = stage_files(options.out, stage, "openvino")[0]
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.name.endswith(".scales"):
            scales = onnx.numpy_helper.to_array(tensor)
            tensor.raw_data = (1.25 * scales).astype(scales.dtype).tobytes()
    path.write_bytes(model.SerializeToString())
    renew_checksum(options.out, path)
    with pytest.raises(BackendError, match=f"the {stage} stage is wrong on .*int8"):
        Pipeline(options.out, "openvino")


def test_pictures_that_fall_short_publish_nothing_and_the_remedy_redoes_nothing(options):
    before, said = (options.out / "manifest.json").read_bytes(), []
    with pytest.raises(BuildError, match=r"dB from FP32 .* short of 99 dB\. Nothing was published") as refusal:
        build(replace(options, min_psnr=99))
    assert (options.out / "manifest.json").read_bytes() == before
    least = int(re.search(r"--min-psnr (\d+)", str(refusal.value))[1])
    assert build(replace(options, min_psnr=least), said.append).targets[0].eight_bits.cost.least_psnr == least
    assert said == ["Reading the release"]


def test_a_cost_holds_only_at_the_tolerance_that_it_was_measured_at(int8_bundle):
    old = Bundle(int8_bundle).manifest
    target, *others = old.targets
    rebuilt = target.model_copy(update={"eight_bits": target.eight_bits.model_copy(update={"cost": None})})

    def cost_at(tolerance):
        new = old.model_copy(update={"targets": (rebuilt, *others), "tolerance": tolerance})
        return merge(old, new, lambda *_: True, replace=True)[0].targets[0].eight_bits.cost

    assert cost_at(old.tolerance) == target.eight_bits.cost
    assert cost_at(old.tolerance / 2) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backend": "openvino", "precision": "fp8"}, "fp8 is fast only with TensorRT on sm89 and later"),
        ({"backend": "cpu", "precision": "fp8"}, "use --precision int8"),
        ({"backend": "tensorrt", "precision": "fp8", "gpu_arch": "sm86"}, "sm89 and later"),
        (
            {"backend": "cuda", "precision": "int8", "gpu_arch": "sm89"},
            "no faster than 16 bits; use --backend tensorrt",
        ),
        ({"min_psnr": 40}, "are for eight bits"),
        ({"calibration_prompts": ["a fox"]}, "are for eight bits"),
        ({"precision": "int8", "min_psnr": float("nan")}, "from 0 to 100 dB"),
    ],
)
def test_refusals_come_before_any_work(tiny_release, tmp_path, changes, message):
    with pytest.raises(BuildError, match=message):
        build(BuildOptions(tiny_release, tmp_path / "out", **changes))
    assert not (tmp_path / "out").exists()


def test_a_pack_has_only_the_small_embeddings_and_draws_the_same(int8_bundle, pipe, tmp_path):
    whole = Bundle(int8_bundle).manifest
    packed = pack(Bundle(int8_bundle), tmp_path / "pack", "openvino")
    assert not {whole.embeddings.file, whole.targets[0].eight_bits.calibration} & packed.manifest.files.keys()
    with Pipeline(packed) as small:
        assert small.cost == pipe.cost
        assert np.array_equal(small("a fox", **QUICK).images, pipe("a fox", **QUICK).images)
    plain = pack(Bundle(int8_bundle), tmp_path / "plain", "openvino", precision="fp32").manifest
    assert not whole.targets[0].eight_bits.files & plain.files.keys()


def test_a_processor_without_the_floats_of_the_build_gets_fp32(int8_bundle, monkeypatch):
    support = OpenVino.detect()
    if "bf16" not in support.precisions:
        pytest.skip("this build has FP32 floats")
    monkeypatch.setattr(OpenVino, "detect", lambda: replace(support, precisions=("fp32",)))
    assert find_target(Bundle(int8_bundle), "openvino").precision == "fp32"


@pytest.mark.parametrize(
    "harm",
    [lambda e: e.update(scales=None), lambda e: e["scales"].update(shape=[3, 1]), lambda e: e["shape"].reverse()],
)
def test_damaged_embeddings_are_named(options, harm):
    edit_manifest(options.out, lambda manifest: harm(manifest["targets"][0]["eight_bits"]["embeddings"]))
    with pytest.raises(BundleError, match=r"is damaged at .*(embeddings|scales)"):
        Bundle(options.out)


@pytest.mark.thorough
def test_the_target_stays_until_a_build_is_for_its_place(options):
    fewer, options = replace(options.release, buckets=((160, 96),)), replace(options, calibration_prompts=None)
    kept = build(replace(options, release=fewer, backend="cpu", precision="auto")).targets[0]
    assert kept.label == "openvino int8" and kept.eight_bits.cost
    with Pipeline(options.out, "openvino") as pipe:  # it checks itself again, in the bucket that is left
        assert pipe.precision == "int8"
    assert not any(target.eight_bits for target in build(replace(options, release=fewer, precision="auto")).targets)
    assert not any((options.out / name).exists() for name in kept.eight_bits.files)


@on_x86
@pytest.mark.thorough
def test_the_commands_on_onnx_runtime_whose_graphs_openvino_runs_too(tiny_release, bundle_copy, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_bytes(b"\xef\xbb\xbfa fox\r\n\r\n")
    arguments = ["--backend=cpu", "--precision=int8", "--max-batch=4", "--replace", "--calibration-prompts", prompts]
    built = command("tsubu-export", "build", *release_arguments(tiny_release), *arguments, "--out", bundle_copy)
    assert re.search(r"On cpu int8, pictures are \d+\.\d dB from FP32", built.stdout), built.stderr

    path, settings = stage_files(bundle_copy, "step")[0], libraries.onnxruntime().SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "fused.onnx"), 3
    libraries.onnxruntime().InferenceSession(path, settings, ["CPUExecutionProvider"])
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph.node]
    assert fused.count("MatMulIntegerToFloat") == len(quantised_products(path)) > 0

    # Without VNNI, OpenVINO would run those matrix products slower than FP32.
    assert {node.op_type for node in quantised_products(stage_files(bundle_copy, "step", "openvino")[0])} == {"Conv"}
    ran = command("tsubu-run", "a fox", "--steps=2", "--engines", bundle_copy, "-o", tmp_path / "fox.png")
    assert ran.returncode == 0 and re.search(r"(?s)on openvino \(int8.*In int8, pictures are", ran.stderr), ran.stderr

    old = Bundle(bundle_copy).manifest  # a build for another place keeps the two together
    other = next(each for each in old.targets if not each.eight_bits).model_copy(update={"backend": "cuda"})
    merged, _ = merge(old, old.model_copy(update={"targets": (other,)}), lambda *_: True, replace=False)
    assert {each.label for each in merged.targets if each.eight_bits} == {"openvino int8", "cpu int8"}


@pytest.mark.thorough
def test_verify_holds_it_to_the_simulation_and_shows_its_cost(int8_bundle, pipe, models, monkeypatch):
    jobs = Cases.jobs
    monkeypatch.setattr(Cases, "jobs", lambda self, size, count, steps=3: jobs(self, size, count, steps))
    monkeypatch.setattr(Cases, "full", lambda self: self.quick())
    verdict = verify(Bundle(int8_bundle), models, "openvino")
    assert verdict.passed and {"conditioner", "step", "pipeline"} < {each.stage for each in verdict.findings}
    assert [each.psnr for each in verdict.findings if each.stage == "cost"] == [pytest.approx(pipe.cost.psnr, abs=0.5)]
    assert len(verdict.pictures) == 4
