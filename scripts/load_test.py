"""Load `tsubu-serve` on loopback, and compare its pictures, memory and speed with a pipeline in this process."""

import argparse
import base64
import http.client
import io
import json
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from tsubu_runtime import Job, Pipeline, png
from tsubu_runtime.request.jobs import format_sizes, parse_size

CLIENTS = 32
QUEUE = 48  # a little less than the clients ask for at once, so that some are refused
type Body = dict[str, Any]


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path


@dataclass(frozen=True)
class Answer:
    status: int
    retry_after: str | None
    content: bytes


@contextmanager
def serving(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """A ready `tsubu-serve` on a free port."""
    command = [f"{sysconfig.get_path('scripts')}/tsubu-serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
        try:
            while not (ready := re.search(r"ready at \S+:(\d+),", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"tsubu-serve ended: {text}")
                time.sleep(0.05)
            yield Server(process, int(ready[1]), Path(log.name))
        finally:
            process.kill()


def mixed_requests(pipe: Pipeline, count: int, steps: int, seed: int) -> list[Body]:
    rng = random.Random(seed)
    colours, shapes = ("red", "green", "blue", "yellow"), ("circle", "square", "triangle")
    return [
        {
            "prompt": f"a {rng.choice(colours)} {rng.choice(shapes)}" + f", no. {index}" * rng.choice((0, 1, 1, 6)),
            "negative_prompt": rng.choice(("", "", "", "blurry")),
            "size": format_sizes([rng.choice(pipe.plan.sizes)]),
            "n": rng.choice((1, 1, 1, 1, 2, 3)),
            "seed": rng.getrandbits(63),
            "guidance_scale": rng.choice((1, 2.5, 4, 4, 6)),
            "num_inference_steps": steps,
            "sampler": rng.choice(("heun", "multistep")),
        }
        for index in range(count)
    ]


def plan(pipe: Pipeline, body: Body) -> list[Job]:
    settings = dict(body)
    width, height = parse_size(settings.pop("size"))
    return pipe.plan(width=width, height=height, num_images_per_prompt=settings.pop("n"), **settings)


def post(connection: http.client.HTTPConnection, body: Body) -> Answer:
    connection.request("POST", "/v1/images/generations", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    return Answer(response.status, response.getheader("Retry-After"), response.read())


def send_all(port: int, bodies: Sequence[Body]) -> list[Answer]:
    """Each request is sent once. A client that is refused waits as told, and goes on to the next."""
    work, answers = list(enumerate(bodies))[::-1], {}

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            for index, body in iter(take, None):
                answers[index] = answer = post(connection, body)
                until = time.monotonic() + int(answer.retry_after or 0)
                while work and time.monotonic() < until:
                    time.sleep(0.05)

    def take() -> tuple[int, Body] | None:
        try:
            return work.pop()
        except IndexError:
            return None

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return [answers[index] for index in range(len(bodies))]


def difference(one: Image.Image, other: Image.Image) -> float:
    """The mean over the pixels, in 8-bit levels."""
    if one.size != other.size:
        return float("inf")
    return float(np.abs(np.asarray(one, np.int16) - np.asarray(other, np.int16)).mean())


@dataclass(frozen=True)
class Round:
    pictures: int
    refused: int
    faults: list[str]
    worst_difference: float
    served_seconds: float
    engine_seconds: float
    png_seconds: float


def run_round(port: int, pipe: Pipeline, bodies: Sequence[Body]) -> Round:
    """Then makes the same pictures here at their fastest: sorted into full batches, so with other neighbours."""
    start = time.perf_counter()
    answers = send_all(port, bodies)
    served_seconds = time.perf_counter() - start

    served: dict[Job, Body] = {}
    faults = []
    for body, answer in zip(bodies, answers, strict=True):
        if answer.status == 200:
            served |= zip(plan(pipe, body), json.loads(answer.content)["data"], strict=True)
        elif answer.status != 429 or not answer.retry_after:
            faults.append(f"status {answer.status} for {body}: {answer.content!r}")

    jobs = sorted(served, key=lambda job: (job.batch_key, job.seed))
    start = time.perf_counter()
    images = [image for output in pipe.stream(jobs) for image in output.images]
    made = time.perf_counter()
    for image in images:
        png.encode(image)
    encoded = time.perf_counter()

    worst = 0.0
    for job, expected in zip(jobs, images, strict=True):
        image = Image.open(io.BytesIO(base64.b64decode(served[job]["b64_json"])))
        worst = max(worst, found := difference(image, expected))
        if found or (served[job]["seed"], image.info["parameters"]) != (job.seed, pipe.parameters(job)):
            faults.append(f"a wrong picture, {found:.2f} levels off, for {pipe.parameters(job)!r}")
    refused = sum(answer.status == 429 for answer in answers)
    return Round(len(jobs), refused, faults, worst, served_seconds, made - start, encoded - made)


def added_seconds(port: int, pipe: Pipeline, bodies: Sequence[Body]) -> float:
    """The median, over lone requests, of the time served less the time here, image encoding aside."""
    added = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in [*bodies, *bodies]:  # the first pass warms both sides on these shapes
            start = time.perf_counter()
            pipe.run(plan(pipe, body | {"n": 1}))
            middle = time.perf_counter()
            timings = json.loads(post(connection, body | {"n": 1}).content)["timings"]
            added.append(time.perf_counter() - middle - timings["image_encoding"] - (middle - start))
    return statistics.median(added[len(bodies) :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=4, help="the server and this process take turns")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()

    with (
        Pipeline(args.bundle, args.backend) as pipe,
        serving("--engines", args.bundle, "--backend", args.backend, "--max-queue", QUEUE) as server,
    ):
        resident = psutil.Process(server.process.pid).memory_info
        # OpenVINO compiles or plans for each shape that it meets, and this much traffic meets nearly all of them.
        warm_up = [run_round(server.port, pipe, mixed_requests(pipe, args.requests, args.steps, seed=2))]
        print("warmed up", file=sys.stderr)
        bodies = mixed_requests(pipe, args.requests, args.steps, seed=1)
        rounds, memory = [], [resident().rss]
        for index in range(args.rounds):
            rounds.append(run_round(server.port, pipe, bodies[index :: args.rounds]))
            memory.append(resident().rss)
        added = added_seconds(server.port, pipe, bodies[:60])

    def total(name: str) -> float:
        return sum(getattr(one, name) for one in rounds)

    faults = [fault for one in warm_up + rounds for fault in one.faults]
    growth = max(memory) / memory[0] - 1
    share = (total("engine_seconds") + total("png_seconds")) / total("served_seconds")
    print(f"{args.bundle} on {pipe.backend} ({pipe.precision}, {pipe.device}), {args.steps} steps", *faults, sep="\n")
    checks = {
        f"{len(bodies)} requests from {CLIENTS} clients: {total('pictures')} pictures, {total('refused')} refused, "
        f"{len(faults)} faults, at most {max(one.worst_difference for one in rounds):.2f} levels off": not faults,
        f"memory by round: {', '.join(str(size >> 20) for size in memory)} MiB ({growth:+.1%})": growth < 0.05,
        f"{total('pictures') / total('served_seconds'):.1f} pictures/s: {share:.1%} of in-process throughput, or "
        f"{total('engine_seconds') / total('served_seconds'):.1%} if that encodes no PNGs": share >= 0.9,
        f"{added * 1000:.1f} ms added to a lone request": added < 0.01,
    }
    for text, passed in checks.items():
        print("ok    " if passed else "FAILED", text)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
