"""Opening bundles that were moved, damaged or tampered with."""

import json
import random
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from tests.helpers import QUICK, edit_manifest, stage_files
from tsubu_runtime import BackendError, BundleError, Pipeline, RequestError, TsubuError
from tsubu_runtime.backends import backend_class
from tsubu_runtime.bundle.folder import Bundle, find_bundle
from tsubu_runtime.bundle.manifest import BundlePath, Manifest
from tsubu_runtime.sampling import probes
from tsubu_runtime.sampling.selection import find_target


def picture(folder, backend="cpu"):
    with Pipeline(folder, backend) as pipe:
        return pipe("a fox", **QUICK).images


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_a_moved_bundle_runs_also_as_a_hub_caches_symlinks(tiny_bundle, bundle_copy, tmp_path, backend):
    wanted = picture(tiny_bundle, backend)
    moved = bundle_copy.rename(tmp_path / "モデル é")
    assert np.array_equal(picture(moved, backend), wanted)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in moved.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / "blobs" / f"{number:064x}"))
    assert np.array_equal(picture(moved, backend), wanted)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_every_damaged_file_is_named(bundle_copy, damage):
    manifest = Bundle(bundle_copy).manifest
    data = [manifest.tokenizer, manifest.embeddings.file, manifest.boundary_mean.file]
    for path in [*stage_files(bundle_copy, "step"), *(bundle_copy / name for name in data)]:
        good = path.read_bytes()
        path.unlink()
        if damage != "missing":
            path.write_bytes(good[:-1] + (b"" if damage == "truncated" else bytes([good[-1] ^ 1])))
        with pytest.raises(BundleError, match=f"{path.name} (is damaged|can't be read).*tsubu-export build"):
            Pipeline(bundle_copy, "cpu")
        path.write_bytes(good)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=3, targets="in another shape"), "format 3, newer than this tsubu's 2; upgrade"),
        (lambda m: m.update(format=0), "damaged at format"),
        (lambda m: m.update(kind="other"), "not a tsubu manifest"),
        (lambda m: m.update(tokenizer="../tokenizer.json"), "stay inside the bundle"),
        (lambda m: m["targets"][0]["stages"]["step"].update(files=["/etc/hostname"]), "stay inside the bundle"),
        (lambda m: m["targets"][0]["stages"].pop("step"), "lacks a stage"),
        (lambda m: m["files"].pop(m["tokenizer"]), "no checksum"),
        (lambda m: m["embeddings"].update(offset=10**9), "overruns"),
        (lambda m: m.pop("buckets"), "damaged at buckets"),
        (lambda m: m["limits"].update(max_steps=1000), "heun has no schedule for 251 steps"),
        (lambda m: m["buckets"][0].update(width=160), "damaged at buckets.0: the type or shape of cos"),
        (lambda m: m["boundary_mean"].update(shape=[10**400]), "damaged at boundary_mean.shape"),
        (lambda m: m["probes"][0]["outputs"].clear(), "damaged at probes.0"),
        (lambda m: m.update(tokenizer=m["embeddings"]["file"]), "embeddings.bin is no tokenizer"),
        (lambda m: m.update(buckets=[{}] * 10**6), "past the limit of 1 MiB"),
    ],
)
def test_bad_manifests_are_refused(bundle_copy, change, message):
    edit_manifest(bundle_copy, change)
    with pytest.raises(BundleError, match=message):
        Pipeline(bundle_copy, "cpu")


def test_a_long_list_of_faults_is_refused_at_its_first(tiny_bundle):
    data = Bundle(tiny_bundle).manifest.model_dump()
    for name in ("buckets", "targets", "probes", "calls"):
        with pytest.raises(ValidationError) as refusal:
            Manifest.model_validate(data | {name: [{}] * 1000})
        assert refusal.value.error_count() < 20


def test_no_change_to_the_manifest_escapes_as_another_error(bundle_copy):
    clean, draw, refused = Bundle(bundle_copy).manifest.model_dump_json(), random.Random(0), 0
    values = [None, "", [], {}, -1, 0, 1, 4, 32, 64, 2**31 - 1, 10**400, 0.5, "int32", "\ud800"]
    for _ in range(150):
        data = child = json.loads(clean)
        while isinstance(child, dict | list) and child:
            node, key = child, draw.choice(list(child) if isinstance(child, dict) else range(len(child)))
            child = node[key]
        node[key] = draw.choice(values)
        (bundle_copy / "manifest.json").write_text(json.dumps(data))
        try:
            bundle = Bundle(bundle_copy)
            unchecked = backend_class("cpu")(bundle, find_target(bundle, "cpu"))
            Pipeline(bundle, unchecked)("a fox", num_inference_steps=2)
        except TsubuError:
            refused += 1
    assert refused > 100


def test_a_remedy_builds_the_same_model_and_replaces_nothing(bundle_copy):
    edit_manifest(bundle_copy, lambda m: [m["model"].update(name="base"), m["model"]["source"].update(model="base")])
    edit_manifest(bundle_copy, lambda m: m["targets"].pop())
    with pytest.raises(BackendError, match=r"`tsubu-export build --model base .*--backend cpu --out \S+/bundle`"):
        Pipeline(bundle_copy, "cpu")


def test_a_cut_manifest_and_an_empty_folder(bundle_copy, tmp_path):
    path = bundle_copy / "manifest.json"
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(BundleError, match=r"manifest\.json is damaged"):
        Pipeline(bundle_copy)
    with pytest.raises(BundleError, match="is not a bundle"):
        Pipeline(tmp_path)


@given(st.text("a./\\:\n~", max_size=8))
def test_no_accepted_path_leaves_the_folder(tmp_path_factory, name):
    root = tmp_path_factory.getbasetemp().resolve()
    try:
        TypeAdapter(BundlePath).validate_python(name)
    except ValidationError:
        return
    assert root in (root / name).resolve().parents and not set(name) & set("\\:\n")


def test_probes_run_on_the_first_load_only(bundle_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(probes.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    compared = []
    monkeypatch.setattr(probes, "distance", lambda *pair, real=probes.distance: compared.append(1) or real(*pair))
    picture(bundle_copy, "openvino")
    assert not compared, "the build has verified this back end"
    picture(bundle_copy)
    first = len(compared)
    picture(bundle_copy)
    assert 4 <= first == len(compared)


def test_the_default_bundle_is_never_the_demo_beside_a_real_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BundleError, match="no bundle under"):
        find_bundle()
    for name in ("demo", "mine", "base", "small"):
        (tmp_path / "engines" / name).mkdir(parents=True)
        (tmp_path / "engines" / name / "manifest.json").touch()
        assert find_bundle().name == name
    for name in ("small", "base"):
        shutil.move(tmp_path / "engines" / name, tmp_path / "engines" / f"old-{name}")
    with pytest.raises(BundleError, match="several bundles"):
        find_bundle()


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).with_name("data").glob("format-*.tar.xz")), ids=lambda p: p.name
)
@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_bundles_of_every_released_format_still_run(archive, backend, tmp_path):
    """Each archive holds a toy bundle as its release wrote it, and FP32 PyTorch's picture for `QUICK`."""
    with tarfile.open(archive) as contents:
        contents.extractall(tmp_path, filter="data")
    assert np.abs(picture(tmp_path / "bundle", backend) - np.load(tmp_path / "picture.npy")).max() < 1e-3


def test_format_1_says_what_it_lacks(tmp_path):
    with tarfile.open(Path(__file__).with_name("data") / "format-1.tar.xz") as contents:
        contents.extractall(tmp_path, filter="data")
    with Pipeline(tmp_path / "bundle", "cpu") as pipe:
        seen = []
        assert pipe("a fox", num_inference_steps=4, callback=lambda done, _: seen.append(done)).evaluations == [7]
        assert seen == [1, 2, 3, 4]
        with pytest.raises(RequestError, match="no error control; leave the tolerance out, or build"):
            pipe("a fox", tolerance=0.01, **QUICK)
        with pytest.raises(RequestError, match=r"can't edit pictures.*build it again"):
            pipe("a fox", image=np.zeros((128, 128, 3), np.uint8), strength=1, **QUICK)
        with pytest.raises(RequestError, match="no previews; build it again"):
            pipe("a fox", on_preview=print, **QUICK)
        with pytest.raises(RequestError, match="can only start at step 0"):
            pipe.run([replace(pipe.plan("a fox", num_inference_steps=2)[0], first_step=1)])
