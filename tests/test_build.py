"""Rebuilding: nothing stale, nothing lost."""

import os
import re
import resource
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tsubu_export
from scripts.random_release import write_random_release
from tests.helpers import QUICK, SCRIPTS, edit_manifest, release_arguments, stage_files
from tsubu_export.bundling import provenance
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.errors import BuildError, ReleaseError
from tsubu_export.release import open_release
from tsubu_runtime import BundleError, Pipeline, RequestError
from tsubu_runtime.bundle.folder import Bundle


@pytest.fixture
def options(tiny_release, bundle_copy):
    """Those that built the copied bundle."""
    return BuildOptions(tiny_release, bundle_copy, backend="openvino", max_batch=4)


def picture(folder):
    with Pipeline(folder) as pipe:
        return pipe("a fox", **QUICK).images


def work(options):
    phases = []
    build(options, phases.append)
    return [phase for phase in phases if phase != "Reading the release"]


def test_a_second_build_redoes_only_what_changed(options):
    assert work(options) == []
    stage_files(options.out, "decoder")[1].write_bytes(b"cut")
    assert work(options) == ["Exporting the decoder (fp32)"]
    phases = work(replace(options, release=replace(options.release, buckets=((160, 96),))))
    assert "Writing the tables" in phases and not [phase for phase in phases if phase.startswith("Exporting")]
    with Pipeline(options.out) as pipe:
        assert pipe("a fox", **QUICK).images.shape == (1, 96, 160, 3)
        with pytest.raises(RequestError, match=r"choose from 160x96$"):
            pipe("a fox", width=128, height=128)


def test_other_weights_at_the_same_path_and_time_are_rebuilt(options, tmp_path, caplog):
    root = shutil.copytree(options.release.source, tmp_path / "release")
    options = replace(options, release=replace(options.release, source=str(root), vae=str(root / "vae")))
    times = {path: path.stat() for path in root.rglob("*")}
    old = picture(options.out)
    write_random_release(root, "tiny", seed=5)  # a new DiT; the encoder and the VAE stay
    for path, stat in times.items():
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    exported = {phase.split()[2] for phase in work(options) if phase.startswith("Exporting")}
    assert exported == {"conditioner", "start", "step", "update"} and "no longer has the weights" in caplog.text
    shutil.rmtree(root)
    assert np.abs(picture(options.out) - old).max() > 0.05


def test_another_precision_replaces_ours_and_keeps_other_peoples_files(options):
    theirs = [options.out / "notes.txt", options.out / "parts/mine/model.onnx", options.out / "files/notes.txt"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    manifest = build(replace(options, precision="fp32"))
    with Pipeline(options.out) as pipe:
        assert (pipe.backend, pipe.precision) == ("openvino", "fp32")
    assert all(path.read_text() == "mine" for path in theirs)
    left = set(options.out.glob("files/*")) - set(theirs)
    assert left == {options.out / name for name in manifest.files}


def test_a_foreign_or_newer_manifest_is_not_replaced(options, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(BuildError, match="not a tsubu manifest"):
        build(replace(options, out=tmp_path))
    assert (tmp_path / "manifest.json").read_text() == '{"name": "my web app"}'
    edit_manifest(options.out, lambda manifest: manifest.update(format=3))
    with pytest.raises(BundleError, match="upgrade tsubu"):
        build(options)


def test_a_full_disk_leaves_the_old_bundle(options):
    wanted, limits = picture(options.out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(BuildError, match="Free some space"):
            build(replace(options, max_batch=2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(picture(options.out), wanted)
    assert not (options.out / ".tsubu-staging").exists()


@pytest.mark.thorough
def test_a_killed_build_and_two_at_once(options):
    def start(max_batch):
        arguments = [*release_arguments(options.release), "--backend", "openvino", "--max-batch", str(max_batch)]
        command = [SCRIPTS / "tsubu-export", "build", *arguments, "--out", options.out]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    wanted = picture(options.out)
    with start(1) as doomed:
        assert any("Running the DiT in PyTorch" in line for line in doomed.stderr)
        doomed.kill()
    assert np.array_equal(picture(options.out), wanted)
    with start(2) as first, start(3) as second:
        assert [first.wait(), second.wait()] == [0, 0]
    with Pipeline(options.out) as pipe:
        assert pipe.manifest.limits.max_batch in (2, 3)
        assert np.array_equal(pipe("a fox", **QUICK).images, wanted)
    assert len(list(options.out.glob("files/*-dit-probes.bin"))) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "cpu", "precision": "fp16"}, "--precision fp32"),
        ({"backend": "cpu", "gpu_arch": "sm89"}, "--gpu-arch"),
        ({"max_batch": 0}, "--max-batch must be"),
    ],
)
def test_impossible_builds_are_refused(options, change, message):
    with pytest.raises((BuildError, RequestError), match=message):
        build(replace(options, **change))


def test_typed_buckets_overrule_the_releases_list(options, caplog):
    with pytest.raises(ReleaseError, match="multiples of 32"):
        build(replace(options, release=replace(options.release, buckets=((500, 500),))))
    build(replace(options, backend="cpu", release=replace(options.release, buckets=((64, 192),))))
    assert "building 64x192, which the release doesn't list" in caplog.text
    assert picture(options.out).shape == (1, 192, 64, 3)


def test_another_models_bundle_is_replaced_only_when_asked(options, caplog):
    edit_manifest(options.out, lambda manifest: manifest["model"].update(name="base", digests={"dit": "theirs"}))
    before = (options.out / "manifest.json").read_bytes()
    with pytest.raises(BuildError, match=r"holds a bundle of the base model, not of small; .*--replace"):
        build(options)
    assert (options.out / "manifest.json").read_bytes() == before
    assert build(replace(options, replace=True)).model.name == "small"
    assert re.search(r"no longer has the weights \w{10} \(base, snapshot 1000\)$", caplog.text)


def test_another_models_bundle_is_kept_though_its_manifest_is_damaged(options):
    edit_manifest(options.out, lambda manifest: (manifest["model"].update(name="base"), manifest.pop("buckets")))
    with pytest.raises(BuildError, match="holds a bundle of the base model"):
        build(options)


def test_an_unknown_home_is_a_plain_name(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options.out.rename("~nobody-here")
    assert work(replace(options, out=Path("~nobody-here"))) == []
    for change in ({"source": "~nobody-there/x"}, {"key_map": Path("~nobody-there/x")}):
        with pytest.raises(ReleaseError, match="~nobody-there/x"):
            open_release(replace(options.release, **change))


def test_a_bundle_holds_no_path_of_its_builder(tiny_release, tiny_bundle, demo_bundle, tmp_path, monkeypatch):
    private = [Path(tiny_release.source).parent, Path(tsubu_export.__file__).parent]
    for path in filter(Path.is_file, [*tiny_bundle.rglob("*"), *demo_bundle.rglob("*")]):
        assert not [folder for folder in private if bytes(folder) in path.read_bytes()], path
    assert provenance.reopen(Bundle(tiny_bundle)).release.options.source == tiny_release.source

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # another machine
    assert provenance.reopen(Bundle(demo_bundle)).release.name == "demo"
    with pytest.raises(ReleaseError, match="name that folder with --source"):
        provenance.reopen(Bundle(tiny_bundle))
    assert provenance.reopen(Bundle(tiny_bundle), source=tiny_release.source).release.snapshot == 1000
