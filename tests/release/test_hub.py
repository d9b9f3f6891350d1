"""The real hub client against a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, snapshot_download

from tsubu_export.errors import ReleaseError
from tsubu_export.release import ReleaseOptions, open_release

RELEASE, VAE = "nazunaex/tsubuDiT-beta", "owner/vae"
COMMITS = {RELEASE: "a" * 40, VAE: "b" * 40}


def hub_hash(path, content):
    if path.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["User-Agent"]))
        owner, name, *rest = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        repository = f"{owner}/{name}"
        kind, revision, *file = rest or ["revision", "main"]
        if hub.status != 200 or repository not in hub.files:
            return self.reply(max(hub.status, 401))
        files, commit = hub.files[repository], COMMITS[repository]
        if revision not in (commit, "main" if repository == RELEASE else "v1"):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        etags = {path: hub_hash(path, content) for path, content in files.items()}
        if kind == "resolve":
            path = "/".join(file)
            return self.reply(
                200, hub.in_transit(path, files[path]), {"X-Repo-Commit": commit, "ETag": f'"{etags[path]}"'}
            )
        tree = [{"type": "file", "path": path, "size": len(files[path]), "oid": etags[path]} for path in files]
        siblings = [{"rfilename": path, "blobId": etags[path]} for path in files]
        for file in [file for file in siblings if len(file["blobId"]) == 64]:
            file.update(blobId="c" * 40, lfs={"sha256": file["blobId"], "size": 1, "pointerSize": 1})
        info = {"id": repository, "sha": commit, "siblings": siblings}
        self.reply(200, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    lock = {"models": {"vae": {"id": VAE, "revision": "v1"}}}
    copy.edit(copy.snapshot / "metadata.json", lambda metadata: metadata.update(model_lock=lock))
    for folder in ("small/snapshots/snapshot-00000005", "base/snapshots/snapshot-00233907"):
        shutil.copytree(copy.snapshot, copy.root / folder)
    unwanted = ["small/checkpoint-00467813/ema.safetensors", "small/optimizer.pt", "diffusion_pytorch_model.bin"]
    unwanted = dict.fromkeys([*unwanted, "artifacts/qwen-truncated/tokenizer/tokenization.py"], b"unwanted")

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {RELEASE: contents(copy.root) | unwanted, VAE: contents(copy.root / "vae") | unwanted}
    server.requests, server.status, server.in_transit = [], 200, lambda _, content: content
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # What HF_ENDPOINT and its kin would set, had the client not been imported yet.
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("model", "asked", "step"), [("small", None, 1000), ("small", 5, 5), ("base", None, 233907)])
def test_only_the_needed_files_are_fetched(hub, copy, model, asked, step):
    release = open_release(ReleaseOptions(model, snapshot=asked))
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


def flipped(content):
    return content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]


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
