"""The second gate of an eight-bit build: its pictures must be near enough to FP32's."""

import math
from collections.abc import Sequence
from typing import cast

from tsubu_export.bundling.keeping import is_spare_of
from tsubu_export.bundling.store import Report
from tsubu_export.bundling.targets import Choice
from tsubu_export.errors import BuildError
from tsubu_export.quantisation.simulation import Simulation, load_plan
from tsubu_export.reference.models import Models
from tsubu_export.release import Release
from tsubu_export.verify.cost import drawn_by, held_out_jobs, median_and_worst
from tsubu_runtime import Pipeline
from tsubu_runtime.backends import backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import Cost, EightBits, Manifest, Target


def with_cost(
    bundle: Bundle, release: Release, chosen: Sequence[Choice], least: float, threads: int | None, report: Report
) -> Manifest:
    """The bundle's manifest, with a cost for the chosen targets. They share a calibration, so one measures for all."""
    choice = max(chosen, key=lambda each: bool(each.support))
    target = choice.target_in(bundle.manifest)
    own = cast(EightBits, target.eight_bits)
    if own.cost is None or (own.cost.simulated and choice.support):
        cost = _measure(bundle, Models(release), target, choice.support is None, threads, report)
    else:
        cost = own.cost
    if cost.psnr < least:
        raise BuildError(
            f"in {choice.precision}, {cost}, short of {least:g} dB. Nothing was published; "
            f"accept that with --min-psnr {math.floor(cost.psnr)}, or build without --precision"
        )
    costed = own.model_copy(update={"cost": cost.model_copy(update={"least_psnr": least})})
    asked = [choice.target_in(bundle.manifest) for choice in chosen]
    targets = (
        each.model_copy(update={"eight_bits": costed}) if each in asked or is_spare_of(target, each) else each
        for each in bundle.manifest.targets
    )
    return bundle.manifest.model_copy(update={"targets": tuple(targets)})


def _measure(
    bundle: Bundle, models: Models, target: Target, simulated: bool, threads: int | None, report: Report
) -> Cost:
    own = cast(EightBits, target.eight_bits)
    jobs = held_out_jobs(bundle, own.held_out)
    report(f"Drawing {len(jobs)} pictures in {target.precision}")
    if simulated:
        found = drawn_by(Simulation(models, load_plan(bundle.file(cast(str, own.calibration)))), jobs)
    else:
        with Pipeline(bundle, backend_class(target.backend)(bundle, target, threads)) as pipe:
            found = drawn_by(pipe, jobs)
    report("Drawing the same in FP32 PyTorch")
    median, worst = median_and_worst(drawn_by(models, jobs), found)
    return Cost(psnr=round(median, 2), worst_psnr=round(worst, 2), least_psnr=0, simulated=simulated)
