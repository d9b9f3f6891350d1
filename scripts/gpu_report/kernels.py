"""Where the GPU's time goes in the sampling loop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tsubu_runtime import Pipeline
from tsubu_runtime.backends import backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling.selection import find_target

GPU_BACKENDS = ("tensorrt", "cuda")
PROMPT = "a red fox in the snow"
type Span = tuple[str, float, float]
"""A kernel's name, start and end in microseconds."""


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
