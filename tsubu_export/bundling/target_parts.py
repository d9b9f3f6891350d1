"""The parts that make up a target: its graphs, its engines, and what eight bits add."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tsubu_export import graphs
from tsubu_export.bundling import engines, tables
from tsubu_export.bundling.keeping import fastest_first
from tsubu_export.bundling.recipes import DEPENDS_ON, Maker, weights
from tsubu_export.bundling.store import Report
from tsubu_export.bundling.targets import Choice
from tsubu_export.bundling.weights import save_with_weights
from tsubu_export.graphs.dialect import Dialect, Reader
from tsubu_export.quantisation.calibration import calibrate
from tsubu_export.quantisation.prompts import Prompts
from tsubu_export.quantisation.simulation import Simulation, load_plan, save_plan
from tsubu_export.reference.models import Models
from tsubu_runtime.bundle.contract import Stage
from tsubu_runtime.bundle.manifest import (
    BackendName,
    EightBits,
    Limits,
    Precision,
    Size,
    StageFiles,
    Target,
    Toolchain,
)


class _Calibration(NamedTuple):
    precisions: dict[str, Precision]
    """Of the stages that have eight bits."""
    plan: str
    """Its file."""
    simulation: Simulation


class TargetParts:
    def __init__(
        self, maker: Maker, models: Models, sizes: list[Size], limits: Limits, prompts: Prompts, report: Report
    ) -> None:
        self._maker, self._models, self._release = maker, models, models.release
        self._sizes, self._limits, self._prompts, self._report = sizes, limits, prompts, report
        self.contracts: dict[str, Stage] = {}
        """Of the stages that it has made."""

    def targets(self, chosen: Sequence[Choice]) -> tuple[Target, ...]:
        """Those, and whatever else their graphs can serve. Every bundle has FP32 graphs for any processor."""
        choice = chosen[0]
        dialect = Dialect(choice.floats or choice.precision, Reader.of(choice.backend))
        calibration, own = self._eight_bits(choice) if choice.eight_bit_stages else (None, None)
        sources = self._graphs(choice.backend, dialect, calibration)
        found = [self._target(each, sources, own) for each in chosen]
        if own and choice.backend == "cpu":  # or `auto` would prefer OpenVINO's FP32
            stages = self._graphs("openvino", dialect, calibration)
            found.append(found[0].model_copy(update={"backend": "openvino", "stages": stages, "spare": True}))
        if choice.engine and not own:
            found.append(Target(backend="cuda", precision=choice.precision, stages=sources, spare=True))
            if choice.precision == "bf16":
                found.append(Target(backend="openvino", precision="bf16", stages=sources, spare=True))
        portable = self._graphs("cpu", Dialect(reader=Reader.CPU))
        for name in ("openvino", "cpu"):
            if (name, "fp32") != (choice.backend, choice.precision):
                found.append(Target(backend=name, precision="fp32", stages=portable, spare=True))
        return fastest_first(found)

    def _eight_bits(self, choice: Choice) -> tuple[_Calibration, EightBits]:
        """What its graphs are made from, and what else its target needs."""
        models, precisions, sizes, prompts = self._models, choice.eight_bit_stages, self._sizes, self._prompts
        digests, name = weights(self._release), f"{choice.backend}-{choice.precision}"
        write = partial(_write_calibration, models, precisions, prompts.calibration, sizes, self._report)
        inputs = [digests, precisions, prompts.calibration, sizes]
        calibration = self._maker.part(f"calibration-{name}", inputs, None, write)
        (plan,) = calibration.files
        simulation = Simulation(models, load_plan(self._maker.store.folder / plan))
        embeddings = self._maker.part(
            "embeddings-int8",
            weights(self._release, "encoder"),
            "Writing the embeddings (int8)",
            partial(tables.write_eight_bit_embeddings, models),
        )
        checks = self._maker.part(
            f"probes-{name}",
            [digests, plan, sizes, self._limits],
            f"Simulating {choice.precision} in PyTorch",
            partial(tables.write_simulated_probes, precisions, simulation, sizes, self._limits),
        )
        facts = {"embeddings": embeddings.content, "spared": calibration.content, "held_out": prompts.held_out}
        return _Calibration(precisions, plan, simulation), EightBits(calibration=plan, **facts, **checks.content)

    def _target(self, choice: Choice, stages: dict[str, StageFiles], eight_bits: EightBits | None) -> Target:
        if choice.engine:
            stages = {stage: self._engine(stage, files, choice.engine) for stage, files in stages.items()}
        return Target(
            backend=choice.backend,
            precision=choice.precision,
            stages=stages,
            engine=choice.engine,
            eight_bits=eight_bits,
        )

    def _graphs(
        self, backend: BackendName, dialect: Dialect, calibration: _Calibration | None = None
    ) -> dict[str, StageFiles]:
        def graph(stage: str) -> StageFiles:
            if not calibration or stage not in calibration.precisions:
                return self._graph(stage, Dialect() if stage in graphs.SAMPLER_STAGES else dialect)
            # With FP32 floats it may meet a processor without VNNI. One with BF16 has it, and is faster on matrices.
            pointwise = (stage, backend, dialect.precision) == ("step", "openvino", "fp32")
            return self._graph(stage, replace(dialect, pointwise_integers=pointwise), calibration)

        return {stage: graph(stage) for stage in graphs.STAGES}

    def _graph(self, stage: str, dialect: Dialect, calibration: _Calibration | None = None) -> StageFiles:
        """In eight bits, if it has a calibration."""
        name, precision, inputs = f"{stage}-{dialect.name}", dialect.precision, list[object]()
        write = partial(_write_graph, stage, self._models, dialect)
        if calibration:
            precision, inputs = calibration.precisions[stage], [calibration.plan]
            name += f"-{precision}-pointwise" if dialect.pointwise_integers else f"-{precision}"
            write = partial(_write_eight_bit_graph, stage, calibration.simulation, dialect)
        inputs += [weights(self._release, *DEPENDS_ON[stage]), dialect]
        part = self._maker.part(name, inputs, f"Exporting the {stage} ({precision})", write)
        self.contracts[stage] = Stage.model_validate(part.content)
        return StageFiles(files=tuple(part.files), precision=precision)

    def _engine(self, stage: str, source: StageFiles, engine: Toolchain) -> StageFiles:
        """Its graph counts by its bytes, whatever code and libraries wrote them."""
        axes = engines.axis_ranges(stage, self._sizes, self._limits)
        used = {axis for port in self.contracts[stage].inputs.values() for axis in port.axes}
        axes = {axis: sizes for axis, sizes in axes.items() if axis in used}
        part = self._maker.store.part(
            f"{stage}-{engine.gpu_arch}",
            [source, axes, engine, version("polygraphy")],
            f"Building the {stage} engine for {engine.gpu_arch}",
            partial(_write_engine, stage, self._maker.store.folder / source.files[0], axes, engine),
        )
        self._maker.files |= part.files
        return StageFiles(files=tuple(part.files), precision=source.precision)


def _write_graph(stage: str, models: Models, dialect: Dialect, folder: Path) -> Stage:
    graph = graphs.make_graph(stage, models, dialect)
    save_with_weights(graph.model(), folder / f"{stage}.onnx")
    return graph.contract


def _write_calibration(
    models: Models,
    stages: dict[str, Precision],
    prompts: Sequence[str],
    sizes: list[Size],
    report: Report,
    folder: Path,
) -> dict[str, list[str]]:
    plan, spared = calibrate(models, stages["step"], stages, prompts, sizes, report)
    save_plan(plan, folder / "calibration.pt")
    return spared


def _write_eight_bit_graph(stage: str, simulation: Simulation, dialect: Dialect, folder: Path) -> Stage:
    """Its annotation makes the simulation's code count for the part."""
    return _write_graph(stage, simulation, dialect, folder)


def _write_engine(stage: str, graph: Path, axes: dict[str, engines.Range], engine: Toolchain, folder: Path) -> None:
    engines.build_engine(graph, folder / f"{stage}.plan", axes, engine)
