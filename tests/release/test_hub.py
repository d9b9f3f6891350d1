"""The real hub client against a mock hub on loopback."""

import shutil
from urllib.parse import unquote

import pytest
from huggingface_hub import file_download, snapshot_download

from tests.mock_hub import contents, flipped, mock_hub, stop
from tsubu_export.errors import ReleaseError
from tsubu_export.release import ReleaseOptions, open_release

RELEASE, VAE = "nazunaex/tsubuDiT-beta", "owner/vae"
COMMITS = {RELEASE: "a" * 40, VAE: "b" * 40}


@pytest.fixture
def hub(copy, tmp_path):
    lock = {"models": {"vae": {"id": VAE, "revision": "v1"}}}
    copy.edit(copy.snapshot / "metadata.json", lambda metadata: metadata.update(model_lock=lock))
    for folder in ("small/snapshots/snapshot-00000005", "base/snapshots/snapshot-00233907"):
        shutil.copytree(copy.snapshot, copy.root / folder)
    unwanted = ["small/checkpoint-00467813/ema.safetensors", "small/optimizer.pt", "diffusion_pytorch_model.bin"]
    unwanted = dict.fromkeys([*unwanted, "artifacts/qwen-truncated/tokenizer/tokenization.py"], b"unwanted")

    files = {RELEASE: contents(copy.root) | unwanted, VAE: contents(copy.root / "vae") | unwanted}
    with mock_hub(files, COMMITS, tmp_path / "cache") as server:
        server.branches[VAE] = "v1"
        yield server


@pytest.mark.parametrize(("model", "asked", "step"), [("small", None, 1000), ("small", 5, 5), ("base", None, 233907)])
def test_only_the_needed_files_are_fetched(hub, copy, model, asked, step):
    release = open_release(ReleaseOptions(model, snapshot=asked))
    assert release.describe()["snapshots"] == ([5, 1000] if model == "small" else [233907])
    assert release.digests == copy.open().digests
    assert release.options == ReleaseOptions(model, RELEASE, "a" * 40, step, VAE, vae_revision="b" * 40)
    paths = [unquote(path) for _, path, _ in hub.requests if "/resolve/" in path]
    wanted = (f"{model}/snapshots/snapshot-{step:08}/", "artifacts/qwen-truncated/", f"/{VAE}/")
    assert all(any(part in path for part in wanted) and path.endswith((".json", ".safetensors")) for path in paths)
    assert all(f"/{RELEASE}" in path or f"/{VAE}" in path for _, path, _ in hub.requests)
    assert not any("torch" in agent or "agent/" in agent for *_, agent in hub.requests)


def test_the_cache_serves_when_the_hub_is_gone(hub, tmp_path):
    online = open_release(ReleaseOptions())
    hub.requests.clear()
    assert open_release(online.options) == online
    assert not hub.requests  # commits can't change
    stop(hub)
    assert open_release(ReleaseOptions()) == online
    with pytest.raises(ReleaseError, match=r"can't be reached.*--source.*--model demo"):
        open_release(ReleaseOptions("base"))

    linked = open_release(ReleaseOptions(source=str(tmp_path / "cache/models--nazunaex--tsubuDiT-beta")))
    assert linked.weights.is_symlink()
    assert linked.digests == online.digests
    assert linked.load_tokenizer().eos_token_id is not None


FROZEN = ["artifacts/qwen-truncated/model.safetensors", "diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("name", FROZEN)
def test_a_damaged_download_fails_the_hubs_hash(hub, monkeypatch, name, links):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: links)
    hub.in_transit = lambda path, content: flipped(content) if path == name else content
    with pytest.raises(ReleaseError, match=f"{name} doesn't have the hash that the hub gave"):
        open_release(ReleaseOptions())


def test_later_damage_fails_the_hubs_hash_with_no_network(hub, tmp_path):
    release = open_release(ReleaseOptions())
    assert {"model.safetensors", "tokenizer.json", "config.json"} <= set(release.findings["hashes_checked"])
    local = ReleaseOptions(source=snapshot_download(RELEASE, local_dir=tmp_path / "local"), vae=str(release.vae_folder))
    stop(hub)
    assert open_release(local).digests == release.digests
    for options, path in [
        (local, tmp_path / "local" / FROZEN[0]),
        (release.options, release.vae_folder / FROZEN[1]),
        (release.options, release.encoder_folder / "tokenizer/tokenizer.json"),
    ]:
        good = path.read_bytes()
        path.write_bytes(flipped(good) if path.suffix != ".json" else good + b" ")
        with pytest.raises(ReleaseError, match=f"{path.name} doesn't have the hash"):
            open_release(options)
        path.write_bytes(good)


@pytest.mark.parametrize("status", [401, 403, 503])
def test_a_refusal_is_reported(hub, status):
    hub.status = status
    with pytest.raises(ReleaseError, match=rf"HTTP {status}.*--source.*--model demo"):
        open_release(ReleaseOptions())


def test_what_the_hub_lacks_is_named(hub):
    with pytest.raises(ReleaseError, match="no revision 'v9'"):
        open_release(ReleaseOptions(revision="v9"))
    with pytest.raises(ReleaseError, match="--snapshot takes 5, 1000"):
        open_release(ReleaseOptions(snapshot=7))
    del hub.files[VAE]["diffusion_pytorch_model.safetensors"]
    with pytest.raises(ReleaseError, match="only safetensors"):
        open_release(ReleaseOptions())


def test_licences_are_fetched_also_beside_weights_that_another_program_cached(hub):
    card = b"---\nlicense: mit\n---\nA VAE."
    hub.files[RELEASE] |= {"LICENSE": b"ours", "README.md": card, "artifacts/qwen-truncated/NOTICE.txt": b"Qwen's"}
    hub.files[VAE] |= {"README.md": card, "license_check.py": b"unwanted"}
    snapshot_download(VAE, revision=COMMITS[VAE], allow_patterns=["config.json", "*.safetensors"])
    found = open_release(ReleaseOptions(vae_revision=COMMITS[VAE])).licences
    wanted = {"release-LICENSE": b"ours", "encoder-NOTICE.txt": b"Qwen's", "vae-README.md": card}
    assert {name: path.read_bytes() for name, path in found.items()} == wanted
