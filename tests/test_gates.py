"""A fault in any part of a bundle stops the build, and stops the first load of a bundle that has it."""

import shutil

import numpy as np
import onnx
import pytest

from tests.helpers import edit_manifest, renew_checksum
from tsubu_export.bundling import build as building
from tsubu_export.bundling import provenance
from tsubu_export.errors import VerificationError
from tsubu_export.verify.run import verify
from tsubu_runtime import BackendError, Pipeline
from tsubu_runtime.backends.workspace import InMemory
from tsubu_runtime.bundle.folder import Bundle


def zero_output(stage, name):
    def spoil(bundle):
        for target in bundle.manifest.targets:
            path = bundle.folder / target.stages[stage].files[0]
            model = onnx.load(path, load_external_data=False)
            node = next(node for node in model.graph.node if name in node.output)
            node.output[:] = [f"{name}.Before{len(model.graph.node)}"]
            model.graph.node.append(onnx.helper.make_node("Sub", [node.output[0]] * 2, [name]))
            onnx.save(model, path)

    return spoil


def change_tables(find, change):
    def spoil(bundle):
        for table in find(bundle.manifest):
            dtype = np.uint16 if table.dtype == "bfloat16" else table.dtype
            values = np.memmap(bundle.folder / table.file, dtype, "r+", table.offset, table.shape)
            values[:] = change(values.copy()).reshape(table.shape)
            values.flush()

    return spoil


def transposed(table):
    return table.reshape(5, 3, -1).transpose(1, 0, 2)


def rolled(table):
    return np.roll(table, 1, 0 if len(table) > 1 else -1)


THIRD_ROPE = change_tables(lambda m: [m.buckets[2].cos, m.buckets[2].sin], transposed)
FAULTS = {
    **{
        name: ("conditioner", zero_output("conditioner", name))
        for name in ("row_text", "text_rows", "has_text", "text_bias")
    },
    **{name: ("start", zero_output("start", name)) for name in ("previous", "progress")},
    **{name: ("update", zero_output("update", name)) for name in ("next_has_previous", "next_place")},
    "the third bucket's RoPE": ("pipeline", THIRD_ROPE),
    "embeddings": ("pipeline", change_tables(lambda m: [m.embeddings], rolled)),
    **{
        name: ("pipeline", change_tables(lambda m, name=name: [m.samplers[name].rows], lambda rows: 0.9 * rows))
        for name in ("heun", "euler", "multistep")
    },
}


def spoil_under_true_checksums(folder, fault):
    bundle = Bundle(folder)
    fault(bundle)
    for name in bundle.manifest.files:
        renew_checksum(folder, folder / name)


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_load_catches(bundle_copy, name):
    stage, fault = FAULTS[name]
    spoil_under_true_checksums(bundle_copy, fault)
    with pytest.raises(BackendError, match=f"the {stage} stage is wrong on OpenVINO"):
        Pipeline(bundle_copy, "openvino")


@pytest.mark.parametrize("name", ["row_text", "the third bucket's RoPE"])
def test_the_build_catches(tiny_release, bundle_copy, tmp_path, monkeypatch, name):
    (stage, fault), real = FAULTS[name], building.verify_quickly

    def check_a_spoilt_copy(bundle, *arguments):
        copy = shutil.copytree(bundle.folder, tmp_path / "spoilt")
        (copy / "manifest.json").write_text(bundle.manifest.model_dump_json())
        spoil_under_true_checksums(copy, fault)
        return real(Bundle(copy), *arguments)

    monkeypatch.setattr(building, "verify_quickly", check_a_spoilt_copy)
    with pytest.raises(VerificationError, match=f"the {stage} stage is wrong on cpu"):
        building.build(building.BuildOptions(tiny_release, bundle_copy, "cpu", max_batch=4))


@pytest.mark.thorough
def test_verify_uses_the_bundles_own_tables(bundle_copy):
    spoil_under_true_checksums(bundle_copy, THIRD_ROPE)
    bundle = Bundle(bundle_copy)
    failed = [finding for finding in verify(bundle, provenance.reopen(bundle), "cpu").findings if not finding]
    assert failed and all(finding.case.startswith("96x160") for finding in failed)


def test_buckets_that_trade_tables_in_the_manifest_are_caught(bundle_copy):
    def trade(manifest):
        _, wide, tall = manifest["buckets"]
        tall.update(cos=wide["cos"], sin=wide["sin"])

    edit_manifest(bundle_copy, trade)
    with pytest.raises(BackendError, match=r"pipeline stage is wrong.*96x160"):
        Pipeline(bundle_copy, "openvino")


def test_the_first_load_runs_the_back_ends_own_loop(bundle_copy, tmp_path, monkeypatch):
    def forget_the_velocity(self, name, source, real=InMemory.copy):
        real(self, name, name if name == "previous" else source)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(InMemory, "copy", forget_the_velocity)
    with pytest.raises(BackendError, match=r"pipeline stage is wrong.*batch 4"):
        Pipeline(bundle_copy, "cpu")
