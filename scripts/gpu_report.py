"""Build, verify, test, time and profile tsubu on this machine's GPU, and write it all to one JSON report.

Run `python -m scripts.gpu_report` in a checkout. The weights are random, so nothing is downloaded. Each step is a
process of its own: one that fails or crashes is recorded with what it said, and the rest go on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tsubu_runtime import Pipeline
from tsubu_runtime.backends import backend_class, libraries
from tsubu_runtime.backends.device import on_gpu
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling.selection import find_target

ROOT = Path(__file__).parents[1]
EXPORT = [sys.executable, "-c", "from tsubu_export.cli import main; main()"]
SELF = [sys.executable, "-m", "scripts.gpu_report"]
GPU_BACKENDS = ("tensorrt", "cuda")
PROMPT = "a red fox in the snow"
Span = tuple[str, float, float]
"""A kernel's name, start and end in microseconds."""


class Report:
    def __init__(self, path: Path, limit: float) -> None:
        self._path, self._limit = path, limit
        self.steps: dict[str, dict[str, Any]] = {}
        path.write_text("{}", encoding="utf-8")  # an unwritable place fails now

    def step(self, name: str, *command: object) -> bool:
        words, start = list(map(str, command)), time.perf_counter()
        print(f"{name}: ", end="", flush=True)
        try:
            done = subprocess.run(words, cwd=ROOT, capture_output=True, timeout=self._limit)
            status: int | str = done.returncode
            out, said = done.stdout, done.stderr
        except subprocess.TimeoutExpired as error:
            status, out, said = f"stopped after {self._limit:g} s", error.stdout or b"", error.stderr or b""
        except OSError as error:
            status, out, said = "not started", b"", str(error).encode()
        try:
            output = json.loads(out)
        except ValueError:
            output = out.decode(errors="replace").splitlines()
        seconds, messages = round(time.perf_counter() - start, 1), said.decode(errors="replace").splitlines()
        self.steps[name] = {"command": words, "status": status, "seconds": seconds}
        self.steps[name] |= {"output": output, "messages": messages}
        self._path.write_text(json.dumps(self.steps, indent=1), encoding="utf-8")
        print(f"ok in {seconds} s" if status == 0 else f"FAILED ({status}) {''.join(messages[-1:])}")
        return status == 0


def summarise(spans: Sequence[Span], evaluations: int) -> dict[str, Any]:
    """The share of the loop in which nothing runs on the GPU, and each kernel's part of one evaluation."""
    if not spans:
        return {"idle_share": None, "kernels": []}
    times, busy = defaultdict(list), 0.0
    first = reached = min(start for _, start, _ in spans)
    for name, start, end in sorted(spans, key=lambda span: span[1]):
        times[name].append(end - start)
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)  # kernels may overlap
    kernels = [
        {"name": name, "launches": len(own) / evaluations, "microseconds": sum(own) / evaluations}
        for name, own in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
    return {"idle_share": 1 - busy / (reached - first), "busy_seconds": busy / 1e6, "kernels": kernels}


def memory(folder: str, name: str) -> dict[str, int]:
    """The driver counts the whole card, so other programs on it must be still. The first figure has CUDA's context."""

    def used() -> int:
        _, free, total = libraries.cuda_driver().cuMemGetInfo()
        return total - free

    with on_gpu():
        before = used()
        with Pipeline(folder, name) as pipe:
            for _ in range(3):
                pipe(PROMPT)
            return {"bytes_before_loading": before, "bytes_added_at_batch_1": used() - before}


def profile(folder: str, name: str) -> dict[str, Any]:
    """CUPTI, behind PyTorch's profiler, sees the kernels of every library in the process."""
    import torch
    from torch import profiler

    if name in GPU_BACKENDS:
        torch.cuda.init()  # fails on a CPU build, whose profiler would see nothing
    with profiler.profile():  # CUPTI has to start before the graphs are recorded
        pass
    bundle = Bundle(folder)
    backend = backend_class(find_target(bundle, name).backend)(bundle, find_target(bundle, name))
    workspace, spans = backend.workspace, list[Span]()

    @contextmanager
    def traced(tensors: Any) -> Iterator[Any]:
        with profiler.profile() as trace, workspace(tensors) as opened:
            yield opened
        events = [e for e in trace.events() or () if e.device_type == torch.autograd.DeviceType.CUDA]
        inside = [e for e in events if "HtoD" not in e.name and "DtoH" not in e.name]  # those bracket the loop
        spans.extend((e.name, e.time_range.start, e.time_range.end) for e in inside)

    with Pipeline(bundle, backend) as pipe:
        timings = [pipe(PROMPT).timings for _ in range(3)][-1]
        vars(backend)["workspace"] = traced
        (evaluations,) = pipe(PROMPT).evaluations
    return {"seconds_unprofiled": timings, "evaluations": evaluations} | summarise(spans, evaluations)


def try_rtx() -> str:
    """Asks TensorRT-RTX itself about this card. tsubu goes by its list of architectures, which lacks the H100."""
    trt = libraries.require("tensorrt_rtx", "rtx")
    logger = trt.Logger(trt.Logger.WARNING)
    with on_gpu():
        builder, runtime = trt.Builder(logger), trt.Runtime(logger)
        network, config = builder.create_network(), builder.create_builder_config()
        x = network.add_input("x", trt.float16, (64, 64))
        plain = trt.MatrixOperation.NONE
        network.mark_output(network.add_matrix_multiply(x, plain, x, plain).get_output(0))
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        plan = builder.build_serialized_network(network, config)
        engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
        accepted = engine is not None and engine.create_execution_context() is not None
    return "it compiles an engine for this card" if accepted else "it refuses this card; see the messages"


PROBES: dict[str, Any] = {"memory": memory, "profile": profile, "rtx": try_rtx}


def run(report: Report, work: Path, arguments: argparse.Namespace) -> None:
    report.step("nvidia-smi", "nvidia-smi")
    report.step("doctor", *EXPORT, "doctor", "--json")
    report.step("TensorRT-RTX on this card", *SELF, "--probe", "rtx")
    if not arguments.no_tests:
        report.step("GPU tests", sys.executable, "-m", "pytest", "tests/gpu", "-v", "--tb=short")
    release, model = work / "release", "base" if arguments.model == "base" else "small"
    if not report.step("release", sys.executable, "-m", "scripts.random_release", release, "--model", arguments.model):
        return
    for target in arguments.targets:
        backend, _, precision = target.partition("-")
        bundle, chosen = work / target, ["--backend", backend]
        source = ["--model", model, "--source", release, "--vae", release / "vae", "--max-batch", arguments.batch]
        building = [*source, *chosen, "--precision", precision or "auto", "--out", bundle]
        if not report.step(f"{target}: build", *EXPORT, "build", *building):
            continue
        report.step(f"{target}: verify", *EXPORT, "verify", bundle, *chosen, "--json")
        for probe in ("memory", "profile") if backend in GPU_BACKENDS else ("profile",):
            report.step(f"{target}: {probe}", *SELF, "--probe", probe, bundle, backend)
        for batch in sorted({1, arguments.batch}):
            timing = [*chosen, "--batch", batch, "--peers", arguments.peers, "--json"]
            report.step(f"{target}: bench, batch {batch}", *EXPORT, "bench", bundle, *timing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--work", type=Path, help="keeps the release and bundles here; default: a temporary folder")
    parser.add_argument("--model", choices=("small", "base", "tiny"), default="small")
    parser.add_argument(
        "--targets",
        nargs="+",
        default=["cuda-bf16", "tensorrt-bf16", "tensorrt-fp16"],
        help="BACKEND or BACKEND-PRECISION; default: %(default)s",
    )
    parser.add_argument("--batch", type=int, default=16, help="the batch to time besides 1")
    parser.add_argument("--peers", default="both", help="as for `tsubu-export bench`")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--step-limit", type=float, default=3600, help="seconds")
    parser.add_argument("--probe", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.probe:
        print(json.dumps(PROBES[arguments.probe[0]](*arguments.probe[1:])))
        return
    report = Report(arguments.out, arguments.step_limit)
    with tempfile.TemporaryDirectory() as temporary:
        run(report, (arguments.work or Path(temporary)).absolute(), arguments)
    failed = [name for name, step in report.steps.items() if step["status"] != 0]
    print(f"{arguments.out}: {len(report.steps)} steps, {len(failed)} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
