"""Which targets of the published bundle go on in a new build's, and what is lost."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tsubu_export.bundling.engines import axis_ranges
from tsubu_export.errors import BuildError
from tsubu_runtime.bundle.manifest import BACKENDS, File, Manifest, Target

type Holds = Callable[[str, File], bool]
"""Whether the folder has that file, undamaged."""
_UNCOVERED = "its engines don't cover the new buckets and limits"


logger = logging.getLogger("tsubu")


def fastest_first(targets: Iterable[Target]) -> tuple[Target, ...]:
    def rank(target: Target) -> tuple[int, bool, bool]:
        return BACKENDS.index(target.backend), not target.eight_bits, target.precision == "fp32"

    return tuple(sorted(targets, key=rank))


def is_spare_of(target: Target, other: Target) -> bool:
    """Whether the other runs that eight-bit target's calibration on another back end."""
    own, others = target.eight_bits, other.eight_bits
    return bool(other.spare and own and others and own.probes == others.probes)


def merge(old: Manifest, new: Manifest, holds: Holds, replace: bool) -> tuple[Manifest, list[str]]:
    """The new manifest with the old targets that still serve it, and words for all that the old one alone offers."""
    obstacles = ["--replace" if replace else _obstacle(target, old, new, holds) for target in old.targets]
    _keep_engines([t for t, obstacle in zip(old.targets, obstacles, strict=True) if obstacle == _UNCOVERED], old, new)
    usable = [_trimmed(t, old, new) for t, obstacle in zip(old.targets, obstacles, strict=True) if not obstacle]
    kept = [target for target in usable if not target.spare and not _has_a_successor(target, new)]
    tolerance = min(old.tolerance, new.tolerance) if kept else new.tolerance  # or a kept target would lose accuracy
    if tolerance < new.tolerance:
        logger.warning(
            "the default tolerance stays at %g for the kept %s; these weights allow %g, which --replace would give",
            *(tolerance, kept[0].label, new.tolerance),
        )
    new = new.model_copy(update={"tolerance": tolerance})
    targets = fastest_first(_verified(target, old, new) for target in _combined(usable, new.targets))
    used = {name for target in targets for name in target.files}
    given_way = {name for target in new.targets for name in target.files} - used
    files = {name: old.files[name] for name in sorted(used - new.files.keys())}
    files |= {name: file for name, file in new.files.items() if name not in given_way}
    merged = new.model_copy(update={"targets": targets, "files": dict(sorted(files.items()))})
    return merged, _losses(old, merged, obstacles)


def _has_a_successor(target: Target, new: Manifest) -> bool:
    return any(_place(each) == _place(target) for each in new.targets if not each.spare)


def _keep_engines(uncovered: Sequence[Target], old: Manifest, new: Manifest) -> None:
    """An engine may need its own GPU to be built again, so only --replace gives one up."""
    if labels := [target.label for target in uncovered if not _has_a_successor(target, new)]:
        buckets = ",".join(f"{bucket.width}x{bucket.height}" for bucket in old.buckets)
        raise BuildError(
            f"the bundle's {', '.join(labels)} can't run the new buckets and batch limit. Keep it with "
            f"--buckets {buckets} --max-batch {old.limits.max_batch}, or give it up with --replace"
        )


def _obstacle(target: Target, old: Manifest, new: Manifest, holds: Holds) -> str | None:
    if old.model.digests != new.model.digests:
        return "built from other weights"
    if old.loop != new.loop or any(old.stages.get(stage) != new.stages[stage] for stage in new.needed_stages):
        return "built for the stages of another version of tsubu"
    if target.engine and not _engines_cover(old, new):
        return _UNCOVERED
    if not all(name in old.files and holds(name, old.files[name]) for name in target.files):
        return "its files are damaged"
    return None


def _engines_cover(old: Manifest, new: Manifest) -> bool:
    """The old bundle's engines take every shape that it allowed, and nothing is known beyond that."""

    def ranges(manifest: Manifest, stage: str) -> dict[str, tuple[int, int, int]]:
        return axis_ranges(stage, [(bucket.width, bucket.height) for bucket in manifest.buckets], manifest.limits)

    def schedule_rows(manifest: Manifest) -> int:
        return max(sampler.rows.shape[0] for sampler in manifest.samplers.values())

    for stage in old.stages.keys() & new.stages.keys():
        had = ranges(old, stage)
        if any(low < had[axis][0] or high > had[axis][2] for axis, (low, _, high) in ranges(new, stage).items()):
            return False
    return schedule_rows(new) <= schedule_rows(old)


def _trimmed(target: Target, old: Manifest, new: Manifest) -> Target:
    """Without the optional stages that the new manifest declares otherwise, or not at all; or calls in lost buckets."""
    stages = {name: files for name, files in target.stages.items() if old.stages[name] == new.stages.get(name)}
    if own := target.eight_bits:
        sizes = {(bucket.width, bucket.height) for bucket in new.buckets}
        own = own.model_copy(update={"calls": tuple(call for call in own.calls if call.size in sizes)})
    return target.model_copy(update={"stages": stages, "eight_bits": own})


def _place(target: Target) -> tuple[str, ...]:
    return (target.engine.library, target.engine.gpu_arch) if target.engine else (target.backend,)


def _combined(old: Sequence[Target], new: Sequence[Target]) -> list[Target]:
    """A target that a build was for stays until another build is for its place. Spares fill what is left.

    An old spare goes with the engines, or the eight-bit target, that it came with.
    """
    asked = [target for target in new if not target.spare]
    kept = [target for target in old if not target.spare and _place(target) not in map(_place, asked)]
    precisions = {target.precision for target in kept if target.engine and not target.eight_bits}
    spares = [target for target in new if target.spare]
    spares += [
        target
        for target in old
        if (target.spare and target.precision in precisions) or any(is_spare_of(each, target) for each in kept)
    ]
    found = asked + kept
    taken = {target.backend for target in found}
    for spare in spares:
        for_any_processor = spare.precision == "fp32" and spare.backend in ("openvino", "cpu")
        if (for_any_processor or spare.backend not in taken) and spare.label not in {each.label for each in found}:
            found.append(spare)
    return found


def _verified(target: Target, old: Manifest, new: Manifest) -> Target:
    """A check holds for the files that it ran, with the tables, probes and version of tsubu that it ran them on."""

    def setting(manifest: Manifest) -> dict[str, Any]:
        return manifest.model_dump(exclude={"model", "tolerance", "targets", "files"})

    same = [each for each in old.targets if (each.label, each.stages) == (target.label, target.stages)]
    if not same or setting(old) != setting(new) or _checks(same[0]) != _checks(target):
        return target.model_copy(update={"verified_on": ()})
    costed = same[0] if old.tolerance == new.tolerance else target  # a cost is measured at the default tolerance
    return target.model_copy(update={"verified_on": same[0].verified_on, "eight_bits": costed.eight_bits})


def _checks(target: Target) -> dict[str, Any] | None:
    return target.eight_bits.model_dump(exclude={"cost"}) if target.eight_bits else None


def _losses(old: Manifest, new: Manifest, obstacles: Sequence[str | None]) -> list[str]:
    model, losses = old.model, []
    if model.digests != new.model.digests:
        losses.append(f"the weights {model.hash} ({model.name}, snapshot {model.snapshot})")
    offered = {(target.label, target.engine) for target in new.targets}
    for target, obstacle in zip(old.targets, obstacles, strict=True):
        if (target.label, target.engine) not in offered:
            toolchain = f" on {target.engine.library} {target.engine.version}" if target.engine else ""
            losses.append(f"{target.label}{toolchain} ({obstacle or 'this build takes its place'})")
    losses += [f"the {name} (only a later tsubu can read it)" for name in old.skipped]
    if new.limits.max_batch < old.limits.max_batch:
        losses.append(f"batches of {old.limits.max_batch}")
    if old.format == new.format and old.model.digests == new.model.digests and old.tolerance != new.tolerance:
        losses.append(f"the default tolerance {old.tolerance:g} (it is now {new.tolerance:g})")
    sizes = {(bucket.width, bucket.height) for bucket in new.buckets}
    return losses + [f"{each.width}x{each.height}" for each in old.buckets if (each.width, each.height) not in sizes]
