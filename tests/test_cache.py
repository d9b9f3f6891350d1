"""What one process keeps for the next spares it work, and never hides damage or changes a picture."""

import os
import shutil

import numpy as np
import pytest

from tests.harms import HARMS
from tests.helpers import QUICK, stage_files
from tsubu_runtime import BundleError, Pipeline
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.openvino_compiler import Compiler
from tsubu_runtime.bundle import files
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.process import cache


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    """Keeps even the toy's files, however new they are."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "LEAST_BYTES", 0)
    monkeypatch.setattr(files, "_TICK_NANOSECONDS", -1)
    return tmp_path / "cache/tsubu/loading"


def picture(folder):
    with Pipeline(folder, "openvino") as pipe:
        return pipe("a fox", **QUICK).images


def test_a_second_load_compiles_nothing_and_damaged_entries_are_made_again(bundle_copy, shelf, monkeypatch):
    wanted, hashed, real = picture(bundle_copy), [], files.CheckedFile._hash
    with monkeypatch.context() as patch:
        patch.setattr(libraries.openvino().Core, "compile_model", None)
        patch.setattr(files.CheckedFile, "_hash", lambda self, file: hashed.append(self.path) or real(self, file))
        patch.setattr(libraries.openvino().Core, "read_model", None)
        assert np.array_equal(picture(bundle_copy), wanted)
    tokenizer = bundle_copy / Bundle(bundle_copy).manifest.tokenizer
    assert set(hashed) == {tokenizer}, "only what is read whole"

    for index, entry in enumerate(shelf.iterdir()):
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.unlink()
        entry.write_bytes(content if index % 3 else content[:index])
    assert np.array_equal(picture(bundle_copy), wanted)


@pytest.mark.parametrize("harm", HARMS)
def test_damage_to_a_file_that_a_second_load_would_not_read_is_caught(bundle_copy, harm):
    picture(bundle_copy)
    embeddings = bundle_copy / Bundle(bundle_copy).manifest.embeddings.file
    for path in (*(stage_files(bundle_copy, stage, "openvino")[1] for stage in ("encoder", "step")), embeddings):
        good, before = path.read_bytes(), path.stat()
        HARMS[harm](path)
        if path.exists():
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(BundleError, match=f"{path.name} (is damaged|can't be read)"):
            picture(bundle_copy)
        path.write_bytes(good)


def test_a_step_that_was_not_read_outlives_its_files_and_never_runs_on_other_weights(tiny_bundle, bundle_copy):
    wide = QUICK | {"prompt": "a fox", "width": 160, "height": 96}
    usual, weights = picture(bundle_copy), stage_files(bundle_copy, "step", "openvino")[1]
    with Pipeline(bundle_copy, "openvino") as pipe:
        good = weights.read_bytes()
        HARMS["overwritten"](weights)
        with pytest.raises(BundleError, match=r"step\.onnx\.data has changed"):
            pipe(**wide)
        assert np.array_equal(pipe("a fox", **QUICK).images, usual)
        weights.write_bytes(good)
        shutil.rmtree(bundle_copy)
        found = pipe(**wide).images
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "LEAST_BYTES", 2**40)  # OpenVINO then reads the files itself
        with Pipeline(tiny_bundle, "openvino") as pipe:
            assert np.array_equal(found, pipe(**wide).images)


def test_rot_that_leaves_no_trace_in_the_file_system_is_caught_where_it_is_read(bundle_copy, monkeypatch):
    monkeypatch.setattr(files, "_stamp", lambda path: (str(path), 0, 0))
    picture(bundle_copy)
    HARMS["overwritten"](bundle_copy / Bundle(bundle_copy).manifest.embeddings.file)
    for words in ("has changed", "is damaged"):
        with pytest.raises(BundleError, match=words):
            picture(bundle_copy)


def test_the_oldest_entries_go_and_an_unwritable_cache_costs_nothing(shelf, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("ab"):
        cache.store(key, lambda: bytes(1000))
        os.utime(cache._path(key), (age, age))
    assert cache.fetch("a")[0] == bytes(1000)
    cache.store("c", lambda: bytes(1000))
    assert [bool(cache.fetch(key)) for key in "abc"] == [True, False, True]

    monkeypatch.setenv("XDG_CACHE_HOME", str(cache._path("a")))
    cache.store("d", lambda: pytest.fail("nothing needs to be made"))
    assert cache.fetch("d") is None


@pytest.mark.parametrize("limit", ["OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
def test_a_graph_compiled_for_other_instructions_is_not_recalled(tiny_bundle, monkeypatch, limit):
    core = libraries.openvino().Core()
    compiler = Compiler(core, 1, ("a graph",))
    compiler.compile(core.read_model(stage_files(tiny_bundle, "start", "openvino")[0]))
    assert compiler.recall() is not None
    monkeypatch.setenv(limit, "SSE41")
    assert compiler.recall() is None
