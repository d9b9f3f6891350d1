"""Bundles that travel: packed, uploaded, and opened from a mock hub."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from pydantic import TypeAdapter
from typer.testing import CliRunner

from tests import futures
from tests.helpers import QUICK, command, stage_files
from tests.mock_hub import contents, flipped, mock_hub, stop
from tsubu_export.bundling import pack as packing
from tsubu_export.bundling.pack import pack
from tsubu_export.cli.app import app
from tsubu_export.errors import BuildError
from tsubu_runtime import BundleError, Pipeline
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.openvino_source import Source
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.remedies import add_here
from tsubu_runtime.sampling.selection import find_target
from tsubu_runtime.serve.service import Service, Settings

REPOSITORY, NAME = "owner/toy", "hf://owner/toy"


def picture(bundle, backend="cpu"):
    with Pipeline(bundle, backend) as pipe:
        return pipe("a fox", **QUICK).images


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


def export(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def wanted(tiny_bundle):
    return picture(tiny_bundle)


@pytest.fixture
def hub(tiny_bundle, tmp_path):
    with mock_hub({REPOSITORY: contents(tiny_bundle)}, {REPOSITORY: "a" * 40}, tmp_path / "cache") as server:
        yield server


def fetched(hub):
    return [path.split("/", 5)[4:] for verb, path, _ in hub.requests if verb == "GET" and "/resolve/" in path]


def needed(folder, backend):
    bundle = Bundle(folder)
    others = {name for target in bundle.manifest.targets for name in target.files} - find_target(bundle, backend).files
    return {"manifest.json", *bundle.manifest.files} - others


def test_a_pack_has_just_one_back_ends_files(tiny_bundle, wanted, tmp_path):
    (out := tmp_path / "empty").mkdir()
    assert "small for cpu fp32" in export("pack", tiny_bundle, out, "--backend", "cpu")
    assert contents(out).keys() == needed(tiny_bundle, "cpu") and entries(tmp_path) == ["empty"]
    assert np.array_equal(picture(out, "auto"), wanted)
    fastest = Bundle(tiny_bundle).manifest.targets[0]
    assert fastest.verified_on and pack(Bundle(tiny_bundle), tmp_path / "a/b", "openvino").manifest.targets == (
        fastest,
    )


def test_a_pack_keeps_an_earlier_format_and_a_later_tsubus_additions(bundle_copy, tmp_path):
    with tarfile.open(Path(__file__).with_name("data") / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    old = pack(Bundle(tmp_path / "old/bundle"), tmp_path / "first", "cpu")
    assert old.manifest.format == 1 and np.abs(picture(old) - np.load(tmp_path / "old/picture.npy")).max() < 1e-3

    futures.grow(bundle_copy)
    assert "target webgpu" in export("inspect", bundle_copy)
    later = pack(Bundle(bundle_copy), tmp_path / "later", "openvino")
    assert later.manifest.skipped == ("stage unreadable",) and "negator.onnx" in later.check()
    assert json.loads((later.folder / "manifest.json").read_bytes())["palette"] == ["red"]
    assert later.manifest.targets[0].verified_on == (), "the manifest had been edited"


def test_a_pack_that_fails_leaves_nothing_and_replaces_nothing(bundle_copy, tmp_path, monkeypatch):
    bundle, out = Bundle(bundle_copy), tmp_path / "out"
    for arguments, message in [
        ((bundle_copy, "cpu"), "replaces nothing"),
        ((bundle_copy / "manifest.json", "cpu"), "replaces nothing"),
        ((out, "tensorrt", "sm89"), "nothing for tensorrt sm89; choose from openvino"),
        ((out, "cpu", "sm89"), "doesn't apply"),
        ((Path(NAME), "cpu"), "`hf upload`"),
    ]:
        with pytest.raises(BuildError, match=message):
            pack(bundle, *arguments)
    with monkeypatch.context() as patch, pytest.raises(BuildError, match="not empty"):
        patch.setattr(packing, "flush", lambda _: (out / "theirs").mkdir(parents=True, exist_ok=True))
        pack(bundle, out, "cpu")
    assert entries(out) == ["theirs"]
    stage_files(bundle_copy, "step")[1].write_bytes(b"cut")
    with pytest.raises(BundleError, match=r"step\.onnx\.data is damaged"):
        pack(bundle, tmp_path / "other", "cpu")
    assert entries(tmp_path) == ["bundle", "out"]


def test_packing_a_folder_needs_neither_the_export_extra_nor_the_hubs_client(tiny_bundle, tmp_path):
    absent = ["torch", "onnx", "onnx_ir", "safetensors", "polygraphy", "psutil", "huggingface_hub"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from tsubu_export.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "pack", tiny_bundle, tmp_path / "out", "--backend", "cpu"], check=True)


def test_an_upload_holds_the_bundle_and_nothing_of_its_build(bundle_copy, tmp_path):
    """The hub applies the folder's .gitignore."""
    (bundle_copy / ".tsubu-staging").mkdir()
    (bundle_copy / ".tsubu-staging/left-by-a-kill").touch()
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "git"], check=True)
    listing = ["git", "--git-dir", tmp_path / "git", "--work-tree", ".", "ls-files", "-o", "-X", ".gitignore"]
    uploaded = subprocess.check_output(listing, cwd=bundle_copy, text=True).split()
    assert set(uploaded) == {".gitignore", "manifest.json", *Bundle(bundle_copy).manifest.files}


def test_only_one_targets_files_are_fetched_and_then_serve_offline(hub, tiny_bundle, wanted, caplog, capfd):
    counts = {"announced": 0, "arrived": 0}

    @contextmanager
    def progress(name, total):
        counts["announced"] += total
        yield lambda count: counts.update(arrived=counts["arrived"] + count)

    assert np.array_equal(picture(Bundle(NAME, progress=progress)), wanted)
    assert sorted(fetched(hub)) == [["a" * 40, name] for name in sorted(needed(tiny_bundle, "cpu"))]
    size = sum(len(hub.files[REPOSITORY][name]) for _, name in fetched(hub) if name != "manifest.json")
    assert counts == {"announced": size, "arrived": size} and capfd.readouterr() == ("", "")
    assert not any("torch" in agent or "agent/" in agent for *_, agent in hub.requests)

    hub.requests.clear()
    assert Bundle(f"{NAME}@{'a' * 40}").check() and not hub.requests
    stop(hub)
    assert np.array_equal(picture(Path(NAME)), wanted)
    assert f"using the cached {NAME}, as the hub can't be reached" in caplog.text
    # Without BF16, OpenVINO runs the very graphs that were fetched.
    lacking = bool({*needed(tiny_bundle, "openvino")} - {*needed(tiny_bundle, "cpu")})
    with Pipeline(NAME) as pipe:
        assert pipe.backend == ("cpu" if lacking else "openvino")
    assert ("using cpu, not openvino: can't fetch" in caplog.text) == lacking


def test_a_new_commit_neither_mixes_in_nor_spoils_the_offline_copy(hub, monkeypatch):
    first = Bundle(NAME)
    first.prepare(find_target(first, "cpu"))
    hub.commits[REPOSITORY] = "b" * 40
    assert Bundle(NAME).address == f"{NAME}@{'b' * 40}"  # and its download goes no further
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Bundle(NAME).address == first.address

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.requests.clear()
    Bundle(NAME).prepare(find_target(first, "cpu"))
    assert not fetched(hub), "equal files are in the cache already"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Bundle(NAME).address.endswith("b" * 40)


def test_what_hf_download_lays_out_is_a_bundle(hub, monkeypatch):
    folder = Path(snapshot_download(REPOSITORY))
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    files, core = stage_files(folder, "conditioner", "openvino"), libraries.openvino().Core()
    assert all(file.is_symlink() for file in files)
    model = Source(core, Bundle(folder), [file.relative_to(folder).as_posix() for file in files]).model()
    assert {port.any_name for port in model.inputs} == {"hidden", "valid", "micro", "times"}
    assert add_here(folder, Bundle(folder).manifest, "cuda").endswith("--out engines/toy-cuda`")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hf://owner", {}, "write hf://OWNER/NAME"),
        ("hf://owner/toy@../x", {}, "write hf://OWNER/NAME"),
        ("hf://owner/other", {}, "no such repository; check its name"),
        ("hf://owner/toy@v9", {}, "no such revision"),
        (NAME, {"gated": True}, "is gated; ask for access"),
        (NAME, {"status": 503}, "HTTP 503; try later"),
        (NAME, {"files": {REPOSITORY: {"README.md": b""}}}, "is not a bundle"),
        (NAME, {"files": {REPOSITORY: {"manifest.json": b"{}"}}}, "is not a tsubu manifest"),
    ],
)
def test_what_cannot_be_opened_says_why(hub, name, change, message):
    vars(hub).update(change)
    with pytest.raises(BundleError, match=message):
        Pipeline(name)


def test_offline_with_nothing_cached(hub, monkeypatch):
    stop(hub)
    with pytest.raises(BundleError, match=r"can't be reached .*once with a connection"):
        Pipeline(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BundleError, match="HF_HUB_OFFLINE is set"):
        Pipeline(NAME)


def test_a_damaged_download_is_named_and_mended(hub):
    hub.in_transit = lambda path, content: flipped(content) if path.endswith("embeddings.bin") else content
    bundle = Bundle(NAME)
    with pytest.raises(BundleError, match=rf"embeddings\.bin of {NAME} is damaged, also when it is fetched again"):
        bundle.table(bundle.manifest.embeddings)
    hub.in_transit = lambda _, content: content
    assert Bundle(NAME).check()
    shutil.rmtree(Path(constants.HF_HUB_CACHE))
    del hub.files[REPOSITORY][Bundle(NAME).manifest.embeddings.file]
    with pytest.raises(BundleError, match="lacks that file; its owner must upload"):
        Pipeline(NAME, "cpu")


def test_the_commands_take_a_name_on_the_hub(hub, tiny_bundle, tmp_path):
    described = json.loads(export("inspect", NAME, "--json"))
    assert described["bundle"] == f"{NAME}@{'a' * 40}" and "not been fetched" in described["checksums"]
    assert [name for _, name in fetched(hub)] == ["manifest.json"]

    arguments = ["a fox", "--engines", NAME, "--steps", 2, "-o", tmp_path / "fox.png"]
    done = command("tsubu-run", *arguments, env=os.environ | hub.environment, check=True)
    assert f"MiB of {NAME}\n" in done.stderr and f"{NAME} on openvino" in done.stderr
    assert {name for _, name in fetched(hub)} == needed(tiny_bundle, "openvino")

    export("pack", NAME, tmp_path / "packed", "--backend", "cpu")
    assert contents(tmp_path / "packed").keys() == needed(tiny_bundle, "cpu")
    assert not [path for path in (tmp_path / "packed").rglob("*") if path.is_symlink()]
    assert Service(TypeAdapter(Settings).validate_python({"engines": NAME})).bundle.name == NAME  # as Ray's config
