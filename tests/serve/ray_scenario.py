"""Deploys the shipped config as the manual says, but on CPUs. `test_ray.py` runs this inside a network namespace."""

import base64
import contextlib
import itertools
import os
import re
import select
import socket
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import yaml

from scripts.load_test import difference
from tests.serve.support import GENERATIONS, Api, left_half, photo, picture, saved, until, with_holes
from tsubu_runtime import Pipeline

# Each of Ray's Python processes notes the hosts that it looks up or connects to.
WATCH = """
import pathlib, sys

def note(event, arguments):
    address = arguments if event == "socket.getaddrinfo" else arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple):
        with (pathlib.Path.home() / "hosts").open("a") as hosts:
            print(address[0], file=hosts)

sys.addaudithook(note)
"""


def deploy(bundle):
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], "Ray must be cut off"
    (Path.home() / "sitecustomize.py").write_text(WATCH)
    os.environ["PYTHONPATH"], os.environ["TSUBU_API_KEY"] = str(Path.home()), "sesame"
    os.environ["PATH"] = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # one node, which need not look for its outside address
    config = yaml.safe_load(Path("deploy/ray-serve.yaml").read_text())
    (application,) = config["applications"]
    application["args"] |= {"engines": bundle, "threads": 1, "fit_sizes": True}
    application["deployments"][0]["ray_actor_options"]["num_gpus"] = 0
    (path := Path.home() / "serve.yaml").write_text(yaml.safe_dump(config))
    small = ["--num-cpus=2", "--object-store-memory=100000000", "--include-dashboard=false"]
    subprocess.run(["ray", "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["deploy/start-ray.sh", "--head", *small], check=True)
    subprocess.run(["serve", "run", "--non-blocking", path], check=True)
    return Api(config["http_options"]["port"], "sesame")


def replicas_that_answer(api, having=""):
    """When each made its metrics; two processes can start in the same clock tick. Each scrape reaches one replica."""
    texts = [api.scrape() for _ in range(6)]
    return {
        start for text in texts if having in text for start in re.findall(r"\ntsubu_request_seconds_created.*", text)
    }


def answered(connections):
    for connection in list(connections):
        if select.select([connection.sock], [], [], 0)[0]:
            connections.remove(connection)
            yield connection.getresponse()


def assert_downloads(item):
    """With no key, and often enough to reach both replicas."""
    with httpx.Client(trust_env=False, timeout=60) as http:
        assert {http.get(item.url).content for _ in range(12)} == {base64.b64decode(item.b64_json)}


def assert_edits_and_streams(api):
    pixels, holes = photo(900, 700), left_half(900, 700)  # past the limit of a generation's body
    events = list(
        api.edit({"num_inference_steps": 4}, image=saved(with_holes(pixels, holes)), stream=True, partial_images=2)
    )
    assert [event.type for event in events] == ["image_edit.partial_image"] * 2 + ["image_edit.completed"]
    assert np.array_equal(np.asarray(picture(events[-1]))[~holes], pixels[~holes])
    assert api.openai.images.create_variation(image=saved(photo()), extra_body={"num_inference_steps": 2}).data

    with api.generate(extra={"num_inference_steps": 250}, n=10, stream=True, partial_images=3) as stream:
        next(stream)
    until(lambda: api.metric("tsubu_requests_total", status="499"))


def is_ready(api):
    with contextlib.suppress(httpx.TransportError):
        return api.http.get("/readyz").is_success


def main(bundle):
    api, pipe = deploy(bundle), Pipeline(bundle)
    until(lambda: is_ready(api), 120, pause=0.5)
    assert api.http.get("/v1/models").status_code == 401
    api.http.headers["Authorization"] = "Bearer sesame"
    assert api.http.post(GENERATIONS, json={"prompt": "a", "n": 0}).json()["error"]["param"] == "n"
    assert api.http.post(GENERATIONS, json={"prompt": "a" * 2**21}).status_code == 413
    assert "<title>tsubu" in api.http.get("/").text
    (linked,) = api.generate(size="1024x1024").data
    assert_edits_and_streams(api)

    api.openai = api.openai.with_options(max_retries=2)  # the client's default
    seeds, served, stop = itertools.count(), {}, threading.Event()

    def client():
        while not stop.is_set():
            seed = next(seeds)
            served[seed] = picture(api.generate("quokka", {"seed": seed, "num_inference_steps": 16}).data[0])

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(6)]
        try:
            before = until(lambda: len(found := replicas_that_answer(api, 'status="200"')) == 2 and found, 120)
            # The namespace holds no process but those started here.
            replicas = [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("ray::ServeRepl")]
            assert len(replicas) == 2
            assert_downloads(linked)
            replicas.pop().kill()
            goal = len(served) + 12
            until(lambda: len(served) >= goal, 120)
        finally:
            stop.set()
        for one in clients:
            one.result()
    for seed, image in served.items():
        assert difference(image, pipe("quokka", seed=seed, num_inference_steps=16).images[0]) == 0
    until(lambda: replicas_that_answer(api) - before, 120, pause=0.5)
    assert_downloads(linked)

    # Without the store there are pictures but no links, until Ray has replaced it.
    (store,) = (p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("ray::MemorySt"))
    store.kill()
    assert picture(api.generate().data[0]).size == (128, 128)
    assert_downloads(until(lambda: (item := api.generate().data[0]).url and item, 120, pause=0.5))

    # More slow requests than the replicas and Ray's queue hold. Some are refused, and then all leave.
    slow = []

    def refusal():
        """Requests finish meanwhile, and Ray doesn't count those that it is routing, so one burst may all get in."""
        slow.extend(api.ask(num_inference_steps=250, guidance_scale=2, tolerance=0) for _ in range(20))
        return next((reply for reply in answered(slow) if reply.status == 429), None)

    refused = until(refusal, 20, pause=0.5)
    assert refused.getheader("Retry-After") == "2"
    for connection in slow:
        connection.close()
    until(lambda: api.metric("tsubu_requests_total", status="499") > 1)  # one left its stream

    logs = "".join(path.read_text(errors="replace") for path in Path.home().glob("ray/session_2*/logs/**/*.log"))
    assert "Usage reporting is disabled" in logs
    assert "quokka" not in logs
    assert linked.url.rpartition("/")[2] not in logs
    hosts = set((Path.home() / "hosts").read_text().split())
    assert hosts <= {"127.0.0.1", "::1", "localhost", "0.0.0.0", socket.gethostname()}, hosts


if __name__ == "__main__":
    main(sys.argv[1])
