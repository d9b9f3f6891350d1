"""Runs cases on a back end, and judges the results with Polygraphy's comparator."""

import time
from dataclasses import dataclass
from typing import Any

from polygraphy.backend.base import BaseRunner
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.logger import G_LOGGER

from tsubu_export.verify.cases import Case
from tsubu_runtime.backends import Arrays, Backend
from tsubu_runtime.sampling.probes import distance


@dataclass(frozen=True)
class Finding:
    backend: str
    precision: str
    stage: str
    case: str
    output: str
    distance: float
    """Relative L2 from FP32 PyTorch; for the pipeline's pictures, the root mean square error."""
    limit: float
    psnr: float | None = None

    @property
    def passed(self) -> bool:
        return self.distance <= self.limit

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        found = f"{self.distance:.1e} from PyTorch's" if self.distance < float("inf") else "NaN, infinite or misshapen"
        return (
            f"the {self.stage} stage is wrong on {self.backend} {self.precision}: "
            f"its {self.output} ({self.case}) is {found}; the limit is {self.limit:.1e}"
        )


class StageRunner(BaseRunner):
    """One stage of a bundle, through the very back end that `Pipeline` uses."""

    def __init__(self, backend: Backend, stage: str) -> None:
        super().__init__(name=f"{backend.name}-{stage}")
        self._backend, self._stage = backend, stage

    def infer_impl(self, feed_dict: Arrays) -> Arrays:
        start = time.perf_counter()
        outputs = self._backend.run(self._stage, dict(feed_dict))
        self.inference_time = time.perf_counter() - start
        return outputs


def compare(case: Case, backend: Backend) -> list[Finding]:
    def judge(wanted: Any, found: Any) -> dict[str, Finding]:
        where = (backend.name, backend.precision, case.stage, case.label)
        limits = case.limits[backend.target.stages[case.stage].precision]
        return {name: Finding(*where, name, distance(found[name], wanted[name]), limits[name]) for name in limits}

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), StageRunner(backend, case.stage) as runner:
        results = RunResults()
        results.append(("pytorch", [IterationResult(case.fp32)]))
        results.append((runner.name, [IterationResult(runner.infer(case.inputs, check_inputs=False))]))
        verdicts = Comparator.compare_accuracy(results, compare_func=judge)
    return list(verdicts[0]["pytorch", runner.name][0].values())
