"""Release to parts to manifest; then a check against PyTorch, and only then publication."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tsubu_export.bundling import engines, keeping, provenance
from tsubu_export.bundling.costing import with_cost
from tsubu_export.bundling.parts import Parts
from tsubu_export.bundling.siblings import siblings, stages_verified_by
from tsubu_export.bundling.store import Report, Store, local_folder
from tsubu_export.bundling.targets import Choice, attempts
from tsubu_export.bundling.titles import title
from tsubu_export.errors import BuildError, VerificationError
from tsubu_export.quantisation.prompts import choose_prompts
from tsubu_export.reference.products import fast_products
from tsubu_export.release import Release, ReleaseOptions, open_release
from tsubu_export.release.buckets import CARDS_COUNT
from tsubu_export.verify.run import verify_quickly
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import EIGHT_BITS, Limits, Manifest, Size
from tsubu_runtime.errors import BackendError
from tsubu_runtime.request.jobs import format_sizes, whole_number

LARGEST_BATCH = 64
LEAST_PSNR = 30.0
"""Of eight-bit pictures against FP32's. They then show the same things, and differ in fine detail."""
logger = logging.getLogger("tsubu")


@dataclass(frozen=True)
class BuildOptions:
    release: ReleaseOptions
    out: Path
    backend: str = "auto"
    precision: str = "auto"
    max_batch: int = 8
    gpu_arch: str | None = None
    """One, or several with commas between them."""
    replace: bool = False
    """Whether to give up the bundle that is there: its other targets, and the whole of another model's."""
    threads: int | None = None
    """The most that the back end uses in the check."""
    name: str | None = None
    """Of the model, in PNGs and on a server."""
    calibration_prompts: Iterable[str] | None = None
    """For eight bits, ahead of the release's examples and the built-in ones. The bundle holds none of them."""
    min_psnr: float | None = None
    """What eight-bit pictures must reach."""


def build(options: BuildOptions, report: Report = lambda _: None) -> Manifest:
    limits = Limits(max_batch=whole_number("--max-batch", options.max_batch, 1, LARGEST_BATCH))
    _check_eight_bit_options(options)
    *earlier, last = attempts(options.backend, options.precision, options.gpu_arch)
    out, name = local_folder(options.out), title(options.release, options.name)
    _keep_another_model(Store(out, report), name, options.replace)
    report("Reading the release")
    release = replace(open_release(options.release), name=name)
    sizes = _sizes(release, options.release.buckets)
    prompts = choose_prompts(release.guide.examples if release.guide else (), options.calibration_prompts or ())
    with Store.open(out, report) as store, fast_products(release.spec):
        _keep_another_model(store, name, options.replace)  # a build may have finished there meanwhile
        chosen_name, old = options.name or options.replace, store.published()
        if not chosen_name and old and provenance.is_of_other_files(old.model, release):
            raise BuildError(f"{out} holds other files of the same names; give these a --name, or pass --replace")
        store.siblings = siblings(out, release.digests["dit"])
        parts = Parts(store, release, sizes, limits, prompts, report)
        for chosen in earlier:
            try:
                return _publish(parts, chosen, options, report)
            except (BackendError, VerificationError) as error:
                logger.warning("not using %s %s: %s", chosen[0].backend, chosen[0].precision, error)
        try:
            return _publish(parts, last, options, report)
        except VerificationError:
            store.discard_unpublished()  # an engine may come out right when it is built again
            for engine in filter(None, (choice.engine for choice in last)):
                engines.forget_timings(engine)
            raise


def _publish(parts: Parts, chosen: Sequence[Choice], options: BuildOptions, report: Report) -> Manifest:
    store, losses = parts.store, list[str]()
    manifest = parts.manifest(chosen, error_control=options.precision != "fp32")
    parts.unload()  # the check needs the models' memory, and not them
    if old := store.published():
        manifest, losses = keeping.merge(old, manifest, store.holds, options.replace)
    for choice in chosen:
        manifest = _checked(Bundle(store.folder, manifest), choice, store.siblings, options.threads, report)
    if options.precision in EIGHT_BITS:
        least = LEAST_PSNR if options.min_psnr is None else options.min_psnr
        manifest = with_cost(Bundle(store.folder, manifest), parts.release, chosen, least, options.threads, report)
    provenance.remember(parts.release)
    store.publish(manifest)
    if losses:
        logger.warning("%s no longer has %s", store.folder, ", ".join(losses))
    return manifest


def _checked(bundle: Bundle, choice: Choice, others: Sequence[Path], threads: int | None, report: Report) -> Manifest:
    """The bundle's manifest, with the chosen target verified on this machine if it is for this machine."""
    manifest, target = bundle.manifest, choice.target_in(bundle.manifest)
    if choice.support is None or (fingerprint := choice.support.fingerprint(choice.precision)) in target.verified_on:
        return manifest
    report(f"Checking {choice.backend} {choice.precision} against PyTorch")
    passed = stages_verified_by(others, manifest, target, fingerprint)
    if failures := [finding for finding in verify_quickly(bundle, target, threads, passed) if not finding.passed]:
        raise VerificationError(f"{failures[0]}. Nothing was published; try another --precision or --backend")
    verified = target.model_copy(update={"verified_on": (fingerprint, *target.verified_on)})
    return manifest.model_copy(update={"targets": tuple(verified if t is target else t for t in manifest.targets)})


def _check_eight_bit_options(options: BuildOptions) -> None:
    if options.precision not in EIGHT_BITS and (options.calibration_prompts, options.min_psnr) != (None, None):
        raise BuildError("--calibration-prompts and --min-psnr are for eight bits; add --precision int8, or drop them")
    if options.min_psnr is not None and not 0 <= options.min_psnr <= 100:
        raise BuildError(f"--min-psnr must be from 0 to 100 dB, not {options.min_psnr:g}")


def _keep_another_model(store: Store, name: str, give_up: bool) -> None:
    there = store.model_name()
    if there not in (None, name) and not give_up:
        raise BuildError(
            f"{store.folder} holds a bundle of the {there} model, not of {name}; "
            "choose another --out, or pass --replace to give that bundle up"
        )


def _sizes(release: Release, wanted: Sequence[Size] | None) -> list[Size]:
    """The default comes first."""
    if unknown := [size for size in wanted or () if size not in release.buckets]:
        logger.warning(
            "building %s, which the release doesn't list among its trained sizes (%s); pictures may be poor",
            format_sizes(unknown),
            format_sizes(release.buckets),
        )
    if not wanted and (512, 512) in release.buckets and len(release.buckets) != CARDS_COUNT:
        logger.warning(
            "the model card has %d buckets, and the release's `%s` gives %d; --buckets can name others",
            CARDS_COUNT,
            release.findings["buckets_from"],
            len(release.buckets),
        )
    return sorted(
        dict.fromkeys(wanted or release.buckets), key=lambda size: size not in ((512, 512), release.default_bucket)
    )
