"""Interleaves the contenders, and sums up what they measured."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from tsubu_export.bench.contenders import Call, Command, Resident, Sample, Setup
from tsubu_export.bench.workload import Workload, matrix_rate
from tsubu_export.bundling import provenance
from tsubu_export.errors import BuildError
from tsubu_export.verify.pictures import psnr, rms
from tsubu_runtime import Pipeline
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.hub import Progress

_ALL = "tolerance 0"


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    median: float
    fastest: float
    slowest: float
    stages: dict[str, float]
    ratio: float
    """The median, over the rounds, of this contender's time divided by `Pipeline`'s in the same round."""
    ratio_to_all: float
    """The same against `Pipeline` with all evaluations."""
    evaluations: float
    """The mean for a picture. A peer's leaves out the card's first, which has no weight."""
    matrix_share: float
    """The operations that the pictures need, over what the device's matrix rate allows in this time."""
    psnr: float
    """Of one picture, against FP32 PyTorch."""
    peak_bytes: int
    gpu_bytes: int | None
    cold_start: float | None
    """From a new process to its first two-step picture; for `tsubu-run`, to the end of its first step."""


def _ratio(own: Sequence[Sample], base: Sequence[Sample]) -> float:
    return statistics.median(first.seconds / second.seconds for first, second in zip(own, base, strict=True))


def bench(
    setup: Setup,
    workloads: Sequence[Workload],
    peers: Sequence[str],
    rounds: int,
    report: Callable[[str], None],
    downloads: Progress | None = None,
) -> dict[str, Any]:
    bundle = Bundle(setup.bundle, progress=downloads)
    models = provenance.reopen(bundle, **setup.moved)
    with Pipeline(bundle, setup.backend) as pipe:  # also gets any first-load check out of the way
        for workload in workloads:
            pipe.plan(**workload.call(0))
        on_gpu = pipe.backend in ("tensorrt", "cuda")
    if on_gpu and not torch.cuda.is_available():
        raise BuildError("the peers need a CUDA build of PyTorch; install one, or pass --backend openvino")
    setup = replace(setup, backend=pipe.backend, device="cuda" if on_gpu else "cpu")
    rate = matrix_rate(setup.device, torch.float32 if pipe.precision == "fp32" else torch.bfloat16)

    def gpu_free() -> int:
        return torch.cuda.mem_get_info()[0] if on_gpu else 0

    results, numbers = [], itertools.count(1)
    with ExitStack() as stack:
        exact = stack.enter_context(closing(Resident("exact", setup)))
        ours = stack.enter_context(closing(Resident("pipeline", setup)))
        contenders: dict[str, Callable[[Call], Sample]] = {
            "pipeline": ours,
            _ALL: lambda call: ours(call | {"tolerance": 0}),
            "tsubu-run": Command(setup),
        }
        contenders |= {name: stack.enter_context(closing(Resident(name, setup))) for name in peers}
        cold: dict[str, float] = {}
        gpu_bytes = dict.fromkeys(contenders, 0)
        for workload in workloads:
            for name, contender in contenders.items():
                report(f"{workload}: warming up {name}")
                free, start = gpu_free(), time.perf_counter()
                contender(replace(workload, steps=2).call(0))
                if workload is workloads[0] and name != _ALL:
                    cold[name] = time.perf_counter() - start
                if on_gpu:
                    contender(workload.call(0))  # CUDA graphs are recorded on later calls
                gpu_bytes[name] += free - gpu_free()

            samples: dict[str, list[Sample]] = {name: [] for name in contenders}
            for index in range(rounds):
                call = workload.call(next(numbers))
                for name in list(contenders)[:: -1 if index % 2 else 1]:
                    report(f"{workload}: round {index + 1}, {name}")
                    time.sleep(0.3)  # for the last one's threads to stop spinning
                    samples[name].append(contenders[name](call))
            report(f"{workload}: the FP32 reference")
            wanted = exact(call | {"prompt": call["prompt"][:1]}).pixels[0]
            evaluation, decoding = workload.operations(models)
            for name, own in samples.items():
                seconds = [sample.seconds for sample in own]
                evaluations = statistics.mean(count for sample in own for count in sample.evaluations)
                starts = [sample.first_step for sample in own if sample.first_step is not None]
                result = Result(
                    workload=str(workload),
                    contender=name,
                    median=statistics.median(seconds),
                    fastest=min(seconds),
                    slowest=max(seconds),
                    stages={stage: statistics.median(s.stages[stage] for s in own) for stage in own[0].stages},
                    ratio=_ratio(own, samples["pipeline"]),
                    ratio_to_all=_ratio(own, samples[_ALL]),
                    evaluations=evaluations,
                    matrix_share=(evaluations * evaluation + decoding) / rate / statistics.median(seconds),
                    psnr=psnr(rms(own[-1].pixels[0], wanted)),
                    peak_bytes=max(sample.peak_bytes for sample in own),
                    gpu_bytes=gpu_bytes[name] if on_gpu and not starts and name != _ALL else None,
                    cold_start=statistics.median(starts) if starts else cold.pop(name, None),
                )
                results.append(result)
    setting = {"model": bundle.manifest.model.name, "model_hash": bundle.manifest.model.hash, "backend": pipe.backend}
    setting |= {"precision": pipe.precision, "device": pipe.device, "torch": torch.__version__}
    return setting | {"cores": os.cpu_count(), "matrix_rate": rate, "rounds": rounds, "results": results}
