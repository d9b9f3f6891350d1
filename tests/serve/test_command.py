"""`tsubu-serve` as a process."""

import asyncio
import os
import shutil
import socket
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import typer
from typer.testing import CliRunner

from scripts import load_test
from tests.serve.support import GENERATIONS, Api, until
from tsubu_runtime import Pipeline, __version__
from tsubu_runtime.serve import cli, service
from tsubu_runtime.serve.middleware import access_log
from tsubu_runtime.serve.server import Server


def test_sigterm_finishes_what_was_accepted_and_no_prompt_is_logged(tiny_bundle):
    with load_test.serving("--engines", tiny_bundle) as server, ThreadPoolExecutor() as pool:
        api, process = Api(server.port), psutil.Process(server.process.pid)
        assert [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"] == ["127.0.0.1"]
        api.http.post(f"{GENERATIONS}?prompt=private", json={"prompt": "private " * 200, "size": "private"})
        calls = [pool.submit(api.generate, "private " * 200, {"num_inference_steps": 150}, n=n) for n in (2, 3)]
        until(lambda: api.metric("tsubu_pending_pictures") + api.metric("tsubu_batch_size_sum") >= 5)
        server.process.terminate()
        results = [call.result() for call in calls]
        assert [len(result.data) for result in results] == [2, 3]
        assert server.process.wait(60) == 0
        log = server.log.read_text()
        assert f"id={results[0]._request_id} status=200" in log
        assert "private" not in log


def test_the_version_and_help_for_every_option():
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"tsubu {__version__}\n"
    assert [option.name for option in typer.main.get_command(cli.app).params if not option.help] == []


def test_the_options_reach_the_service_and_its_pipeline(tiny_bundle, engine, monkeypatch):
    opened, served = [], []
    monkeypatch.setattr(service, "Pipeline", lambda _, *arguments: opened.append(arguments) or engine)
    monkeypatch.setattr(Server, "run", lambda server, _: served.append(server._service))
    monkeypatch.setattr(access_log, "handlers", [])
    options = ["--port=0", "--backend=cpu", "--threads=3", "--fit-sizes", "--public-url=https://example.com"]
    assert CliRunner().invoke(cli.app, [f"--engines={tiny_bundle}", *options]).exit_code == 0
    (only,) = served
    asyncio.run(only.start())
    assert (opened, only.settings.fit_sizes, only.public_root) == ([("cpu", 3)], True, "https://example.com")


def refusal(*arguments, key=""):
    command = [f"{sysconfig.get_path('scripts')}/tsubu-serve", "--port", "0", *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=os.environ | {"TSUBU_API_KEY": key}
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("key", ["", " \n"])
def test_another_address_needs_a_key_or_the_opt_out(tiny_bundle, key):
    assert "TSUBU_API_KEY" in refusal("--engines", tiny_bundle, "--host", "0.0.0.0", key=key)


def test_a_taken_port_is_one_line(tiny_bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refusal("--engines", tiny_bundle, "--port", taken.getsockname()[1])


def test_a_bundle_that_fails_to_load_ends_the_server(tiny_bundle, tmp_path):
    damaged = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    for path in damaged.rglob("*-step.onnx"):
        path.write_bytes(b"")
    assert "is damaged" in refusal("--engines", damaged)


@pytest.mark.parametrize("count", [400, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_mixed_requests_each_get_the_right_picture_or_429(tiny_bundle, count):
    with (
        Pipeline(tiny_bundle) as pipe,
        load_test.serving("--engines", tiny_bundle, "--max-queue", 40) as server,
    ):
        result = load_test.run_round(server.port, pipe, load_test.mixed_requests(pipe, count, steps=2, seed=1))
        api = Api(server.port)
        assert result.faults == []
        assert result.refused > 0
        assert api.metric("tsubu_batch_size_sum") == result.pictures > api.metric("tsubu_batch_size_count")
        assert api.metric("tsubu_pending_pictures") == 0
