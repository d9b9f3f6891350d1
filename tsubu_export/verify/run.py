"""The quick check that `build` makes, and the full one of `verify`."""

import itertools
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import numpy as np

from tsubu_export.quantisation.simulation import Simulation, load_plan
from tsubu_export.reference.models import Models
from tsubu_export.reference.products import fast_products
from tsubu_export.verify.cases import Cases
from tsubu_export.verify.compare import Finding, compare
from tsubu_export.verify.cost import drawn_by, held_out_jobs, median_and_worst
from tsubu_export.verify.pictures import Trial, psnr, rms
from tsubu_export.verify.replay import replay
from tsubu_runtime import BackendError, Job, Pipeline
from tsubu_runtime.backends import Backend, backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import EightBits, Target
from tsubu_runtime.sampling import probes
from tsubu_runtime.sampling.selection import backends_of, find_target


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """What can't be checked here, and why."""
    pictures: list[tuple[str, np.ndarray, np.ndarray]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return bool(self.findings) and all(self.findings)


def verify_quickly(
    bundle: Bundle, target: Target, threads: int | None = None, passed: Collection[str] = ()
) -> list[Finding]:
    """The first-load check, so that whatever one of the two would catch, the other does too.

    The stages that have `passed` their probes on this machine already take part only in the whole calls.
    """
    with closing(backend_class(target.backend)(bundle, target, threads)) as backend:
        findings = _findings(backend, probes.run_probes(bundle, backend, target.stages.keys() - set(passed)))
        return findings + _findings(backend, probes.run_calls(bundle, backend)) if all(findings) else findings


def _findings(backend: Backend, comparisons: Iterable[probes.Comparison]) -> list[Finding]:
    return [Finding(backend.name, backend.precision, *comparison) for comparison in comparisons]


def verify(
    bundle: Bundle,
    models: Models,
    backend: str = "all",
    report: Callable[[str], None] = lambda _: None,
    threads: int | None = None,
) -> Verdict:
    """`all` takes every back end of the bundle that this machine has."""
    verdict = Verdict()
    bundle.check()
    with ExitStack() as stack, fast_products(models.release.spec):
        running: list[tuple[Backend, Pipeline]] = []
        for name in backends_of(bundle) if backend == "all" else [backend]:
            try:
                target = find_target(bundle, name)
            except BackendError as error:
                verdict.skipped[name] = str(error)
                continue
            report(f"Loading {name}")
            bundle.prepare(target)
            loaded = backend_class(target.backend)(bundle, target, threads)
            running.append((loaded, stack.enter_context(Pipeline(bundle, loaded))))
        if not running:
            raise BackendError(" | ".join(f"{name}: {reason}" for name, reason in verdict.skipped.items()))

        if plain := [(loaded, pipe) for loaded, pipe in running if not loaded.target.eight_bits]:
            _verify_against(models, bundle, plain, verdict, report)
        for loaded, pipe in running:
            verdict.findings += _findings(loaded, probes.run_probes(bundle, loaded, loaded.target.stages))
            verdict.findings += _findings(loaded, probes.run_calls(bundle, loaded))
            if own := loaded.target.eight_bits:
                _verify_simulation(models, loaded, pipe, own, verdict, report)
                report(f"Checking what {loaded.precision} costs on {loaded.name}")
                _verify_cost(models, bundle, pipe, own, verdict)
    return verdict


def _verify_simulation(
    models: Models, loaded: Backend, pipe: Pipeline, own: EightBits, verdict: Verdict, report: Callable[[str], None]
) -> None:
    if own.calibration is None:
        verdict.skipped[f"{loaded.target.label} in every batch size"] = "a pack has only the stored checks"
        return
    simulation = Simulation(models, load_plan(loaded.bundle.file(own.calibration)))
    # Its pictures stay off the sheet, which is for those against FP32.
    _verify_against(simulation, loaded.bundle, [(loaded, pipe)], replace(verdict, pictures=[]), report)


def _verify_cost(models: Models, bundle: Bundle, pipe: Pipeline, own: EightBits, verdict: Verdict) -> None:
    jobs = held_out_jobs(bundle, own.held_out)
    wanted, found = drawn_by(models, jobs), drawn_by(pipe, jobs)
    median, _ = median_and_worst(wanted, found)
    error, limit = (10 ** (-each / 20) for each in (median, own.cost.least_psnr if own.cost else 0))
    case = f"the median of {len(jobs)} against FP32"
    verdict.findings.append(Finding(pipe.backend, pipe.precision, "cost", case, "pixels", error, limit, median))
    for pair in zip(wanted, found, strict=True):
        verdict.pictures.append((f"{pipe.backend} {pipe.precision}, {psnr(rms(*pair)):.1f} dB", *pair))


def _verify_against(
    models: Models,
    bundle: Bundle,
    running: list[tuple[Backend, Pipeline]],
    verdict: Verdict,
    report: Callable[[str], None],
) -> None:
    manifest = bundle.manifest
    sizes = [(bucket.width, bucket.height) for bucket in manifest.buckets]
    cases = Cases(models, sizes, manifest.limits.max_batch)
    for case in cases.full():
        if manifest.format == 1 and case.stage in ("start", "step", "update"):
            continue  # its one stage for these three is checked below, by its own probes and through the loop
        report(f"Checking the {case.stage}: {case.label}")
        able = [loaded for loaded, _ in running if case.stage in loaded.target.stages]
        verdict.findings += [finding for loaded in able for finding in compare(case, loaded)]
    for size in sizes:
        report("Checking the tables and the loop: {}x{}".format(*size))
        verdict.findings += _verify_loop(models, cases.jobs(size, 1, steps=2)[0], running)
    for size, count in ((sizes[0], 1), (cases.oblong, 3)):
        report("Checking whole pictures: {}x{}".format(*size))
        trial = Trial.of(models, cases.jobs(size, count), "np")
        for _, pipe in running:
            if manifest.tolerance:
                verdict.findings.append(trial.run(pipe)[0])
            finding, result = trial.run(pipe, manifest.tolerance)
            verdict.findings.append(finding)
            caption = f"{pipe.backend} {pipe.precision}"
            verdict.pictures += [(caption, *pair) for pair in zip(trial.fp32, result, strict=True)]
    if editors := [(loaded, pipe) for loaded, pipe in running if "vae_encoder" in loaded.target.stages]:
        report("Checking edits")
        _verify_edits(models, cases, editors, verdict)


def _verify_loop(models: Models, job: Job, running: list[tuple[Backend, Pipeline]]) -> list[Finding]:
    """One short call: in floats by its final state, and in eight bits by each evaluation."""
    if isinstance(models, Simulation):
        return [finding for loaded, _ in running for finding in replay(models, loaded, job)]
    trial = Trial.of(models, [job], "latent")
    return [trial.run(pipe)[0] for _, pipe in running]


def _verify_edits(models: Models, cases: Cases, running: list[tuple[Backend, Pipeline]], verdict: Verdict) -> None:
    """The loop under each sampler, and pictures."""
    size, samplers = cases.sizes[0], running[0][1].manifest.samplers
    for job, name in zip(cases.edits(size, steps=4), itertools.cycle(samplers), strict=False):
        verdict.findings += _verify_loop(models, replace(job, sampler=name), running)
    trial = Trial.of(models, cases.edits(cases.oblong, steps=8), "np")
    for _, pipe in running:
        finding, result = trial.run(pipe)
        verdict.findings.append(finding)
        caption = f"{pipe.backend} {pipe.precision}, an edit"
        verdict.pictures += [(caption, *pair) for pair in zip(trial.fp32, result, strict=True)]
