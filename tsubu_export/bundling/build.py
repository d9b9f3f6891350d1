"""Release to parts to manifest; then a check against PyTorch, and only then publication."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tsubu_export import graphs
from tsubu_export.bundling import engines, provenance, tables
from tsubu_export.bundling.store import Part, Report, Staging, Store
from tsubu_export.bundling.targets import Choice, choices
from tsubu_export.errors import BuildError, VerificationError
from tsubu_export.graphs.dialect import Dialect, Reader
from tsubu_export.graphs.sampler import LOOP
from tsubu_export.proof.verdict import Proof, prove
from tsubu_export.reference.models import Models
from tsubu_export.release import Release, ReleaseOptions, open_release
from tsubu_export.release.buckets import CARDS_COUNT
from tsubu_export.verify.calls import reference_calls
from tsubu_export.verify.cases import Cases
from tsubu_export.verify.run import verify_quickly
from tsubu_runtime import __version__
from tsubu_runtime.bundle.contract import Stage
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import Limits, Manifest, Model, Size, StageFiles, Target, Toolchain
from tsubu_runtime.errors import BackendError
from tsubu_runtime.process.paths import expand_home
from tsubu_runtime.request.jobs import format_sizes, whole_number

LARGEST_BATCH = 64
logger = logging.getLogger("tsubu")

_DEPENDS_ON: dict[str, tuple[str, ...]] = {
    "encoder": ("encoder",),
    "conditioner": ("dit", "binding", "encoder", "tokenizer"),  # the empty prompt's encoding is built in
    "step": ("dit", "binding", "encoder", "tokenizer"),
    "start": ("dit", "binding"),
    "update": ("dit", "binding"),
    "decoder": ("vae",),
}


@dataclass(frozen=True)
class BuildOptions:
    release: ReleaseOptions
    out: Path
    backend: str = "auto"
    precision: str = "auto"
    max_batch: int = 8
    gpu_arch: str | None = None
    replace: bool = False
    """Whether the bundle of another model may be replaced."""
    threads: int | None = None
    """The most that the back end uses in the check."""


def build(options: BuildOptions, report: Report = lambda _: None) -> Manifest:
    limits = Limits(max_batch=whole_number("--max-batch", options.max_batch, 1, LARGEST_BATCH))
    *earlier, last = choices(options.backend, options.precision, options.gpu_arch)
    out = expand_home(options.out)
    _keep_another_model(Store(out, report), options)
    report("Reading the release")
    release = open_release(options.release)
    sizes = _sizes(release, options.release.buckets)
    with Store.open(out, report) as store:
        _keep_another_model(store, options)  # a build may have finished there meanwhile
        proof_part = store.part("proof", _proof_inputs(release), None, lambda to: _write_proof(to, release, report))
        (reading_file,) = proof_part.files
        proof = Proof(provenance.load_reading(out / reading_file), proof_part.content)
        proof.report()
        builder = _Builder(
            store, Models(release.read_as(proof.reading)), proof_part, sizes, limits, report, options.threads
        )
        for choice in earlier:
            try:
                return builder.publish(choice)
            except (BackendError, VerificationError) as error:
                logger.warning("not using %s %s: %s", choice.backend, choice.precision, error)
        try:
            return builder.publish(last)
        except VerificationError:
            store.discard_unpublished()  # an engine may come out right when it is built again
            raise


def _keep_another_model(store: Store, options: BuildOptions) -> None:
    name = store.model_name()
    if name not in (None, options.release.model) and not options.replace:
        raise BuildError(
            f"{store.folder} holds a bundle of the {name} model, not of {options.release.model}; "
            "choose another --out, or pass --replace to give that bundle up"
        )


def _proof_inputs(release: Release) -> list[Any]:
    return [release.digests, release.binding.open_roles, release.buckets, release.options.allow_untrained]


def _write_proof(destination: Staging, release: Release, report: Report) -> dict[str, Any]:
    proof = prove(release, report)
    provenance.save_reading(destination.folder / "reading.json", proof.reading)
    return proof.evidence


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


def _dropped(old: Manifest, new: Manifest) -> list[str]:
    """What a bundle offered, and no longer will."""

    def offers(manifest: Manifest) -> list[str]:
        model = manifest.model
        weights = {name: digest for name, digest in model.digests.items() if new.model.digests.get(name) != digest}
        return [
            *([f"the weights {model.hash} ({model.name}, snapshot {model.snapshot})"] if weights else []),
            *(" ".join([t.backend, t.precision, *([t.engine.gpu_arch] if t.engine else [])]) for t in manifest.targets),
            *(f"{bucket.width}x{bucket.height}" for bucket in manifest.buckets),
        ]

    return [offer for offer in offers(old) if offer not in offers(new)]


@dataclass
class _Builder:
    store: Store
    models: Models
    proof: Part
    sizes: list[Size]
    limits: Limits
    report: Report
    threads: int | None
    contracts: dict[str, Stage] = field(default_factory=dict)

    def publish(self, choice: Choice) -> Manifest:
        manifest = self._manifest(choice)
        self.models = Models(self.models.release)  # the check needs the loaded ones' memory, and not them
        gc.collect()
        if choice.support:
            main, *others = manifest.targets
            checked = main.model_copy(update={"verified_on": (choice.support.fingerprint(choice.precision),)})
            manifest = manifest.model_copy(update={"targets": (checked, *others)})
            if manifest != self.store.published():
                self.report(f"Checking {choice.backend} {choice.precision} against PyTorch")
                bundle = Bundle(self.store.folder, manifest)
                if failures := [
                    finding for finding in verify_quickly(bundle, checked, self.threads) if not finding.passed
                ]:
                    raise VerificationError(
                        f"{failures[0]}. Nothing was published; try another --precision or --backend"
                    )
        old = self.store.published()
        provenance.remember(self.models.release)
        self.store.publish(manifest)
        if old and (dropped := _dropped(old, manifest)):
            logger.warning("%s no longer has %s", self.store.folder, ", ".join(dropped))
        return manifest

    def _manifest(self, choice: Choice) -> Manifest:
        store, models, release = self.store, self.models, self.models.release
        digests = release.digests
        store.files = dict(self.proof.files)
        text = store.part(
            "text",
            [digests["tokenizer"], digests["encoder"]],
            "Writing the tokenizer and embeddings",
            lambda to: tables.write_text(to, models),
        )
        constants = store.part(
            "constants",
            [release.boundary_mean, release.spec, self.sizes, self.limits],
            "Writing the tables",
            lambda to: tables.write_constants(to, models, self.sizes, self.limits),
        )
        targets = self._targets(choice)
        cases = Cases(models, self.sizes, self.limits.max_batch)
        probes = store.part(
            "probes",
            [digests, self.sizes, self.limits],
            "Running the PyTorch reference",
            lambda to: tables.write_probes(to, cases.quick(), reference_calls(models, cases)),
        )
        model = Model(
            name=release.name,
            snapshot=release.snapshot,
            hash=release.model_hash,
            digests=digests,
            source=provenance.describe(release),
            proof=self.proof.content,
            reading=next(iter(self.proof.files)),
        )
        content: dict[str, Any] = text.content | constants.content | probes.content
        content |= {
            "size_rounding": models.size_rounding,
            "stages": self.contracts,
            "loop": LOOP,
            "built_by": __version__,
        }
        return Manifest(model=model, limits=self.limits, targets=targets, files=dict(store.files), **content)

    def _targets(self, choice: Choice) -> tuple[Target, ...]:
        """The chosen one, then whatever else its files can serve. Every bundle has FP32 graphs for any processor."""
        dialect = Dialect(choice.precision, Reader.of(choice.backend))
        sources = self._graphs(dialect)
        stages = sources
        if choice.engine:
            stages = {stage: self._engine(stage, files, choice.engine) for stage, files in sources.items()}
        found = [Target(backend=choice.backend, precision=choice.precision, stages=stages, engine=choice.engine)]
        if choice.engine:
            found.append(Target(backend="cuda", precision=choice.precision, stages=sources))
            if choice.precision == "bf16":
                found.append(Target(backend="openvino", precision="bf16", stages=sources))
        portable = self._graphs(Dialect(reader=Reader.CPU))
        found += [Target(backend=name, precision="fp32", stages=portable) for name in ("openvino", "cpu")]
        return tuple(target for index, target in enumerate(found) if target not in found[:index])

    def _graphs(self, dialect: Dialect) -> dict[str, StageFiles]:
        return {
            stage: self._graph(stage, Dialect() if stage in graphs.SAMPLER_STAGES else dialect)
            for stage in graphs.STAGES
        }

    def _graph(self, stage: str, dialect: Dialect) -> StageFiles:
        def write(to: Staging) -> Stage:
            graph = graphs.make_graph(stage, self.models, dialect)
            graph.save(to.folder / f"{stage}.onnx")
            return graph.contract

        depends_on = [self.models.release.digests[name] for name in _DEPENDS_ON[stage]]
        doing = f"Exporting the {stage} ({dialect.precision})"
        part = self.store.part(f"{stage}-{dialect.name}", depends_on, doing, write)
        self.contracts[stage] = Stage.model_validate(part.content)
        return StageFiles(files=tuple(sorted(part.files)), precision=dialect.precision)

    def _engine(self, stage: str, source: StageFiles, engine: Toolchain) -> StageFiles:
        axes = engines.axis_ranges(stage, self.sizes, self.limits)

        def write(to: Staging) -> None:
            engines.build_engine(self.store.folder / source.files[0], to.folder / f"{stage}.plan", axes, engine)

        doing = f"Building the {stage} engine for {engine.gpu_arch}"
        part = self.store.part(f"{stage}-{engine.gpu_arch}", [source, axes, engine], doing, write)
        return StageFiles(files=tuple(part.files), precision=source.precision)
