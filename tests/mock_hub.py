"""A Hugging Face hub on loopback, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

TIMEOUT = 60
"""Seconds, in place of the user's setting: on one of over 24 days, the client overflows when it connects."""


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
            return self.reply(
                max(hub.status, 401), headers={"X-Error-Code": "RepoNotFound"} if hub.status == 200 else {}
            )
        files, commit = hub.files[repository], hub.commits[repository]
        if revision not in (commit, hub.branches.get(repository, "main")):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        etags = {path: hub_hash(path, content) for path, content in files.items()}
        if kind == "resolve":
            path = "/".join(file)
            if hub.gated:
                return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
            if path not in files:
                return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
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


@contextmanager
def mock_hub(files, commits, cache):
    """`files` and `commits` are by repository. The server's `environment` points another process at it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.commits, server.branches, server.gated = files, commits, {}, False
    server.requests, server.status, server.in_transit = [], 200, lambda _, content: content
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.environment = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    server.environment["HF_HUB_ETAG_TIMEOUT"] = str(TIMEOUT)
    with pytest.MonkeyPatch.context() as patch:
        # What HF_ENDPOINT and its kin would set, had the client not been imported yet.
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", TIMEOUT)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def flipped(content):
    return content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]
