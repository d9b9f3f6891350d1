"""Builds TensorRT engines from the stage graphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Event
from typing import Any

from tsubu_export.graphs import schedules
from tsubu_export.graphs.sampler import LOOP
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.device import find_gpu, on_gpu
from tsubu_runtime.backends.tensorrt import RTX, error_logger, failure, toolchain_for
from tsubu_runtime.bundle.manifest import MAX_TOKENS, PATCH, Limits, Size, Toolchain
from tsubu_runtime.errors import BackendError
from tsubu_runtime.process import cache
from tsubu_runtime.process.interrupts import deferred_interrupt

type Range = tuple[int, int, int]
"""The smallest size of an axis, the one to tune for, and the largest."""
_LEAST_BATCH = 3
"""From this many pictures, TensorRT's step runs the kernels that it chose for the largest batch."""


def axis_ranges(stage: str, sizes: Sequence[Size], limits: Limits) -> dict[str, Range]:
    """By the axis names of the graph's inputs. Engines are tuned for one picture in the first bucket."""

    def span(values: list[int]) -> Range:
        return min(values), values[0], max(values)

    if stage == "vae_encoder":
        return {"width": span([width for width, _ in sizes]), "height": span([height for _, height in sizes])}
    if stage == "decoder":
        columns, rows = ([side // PATCH for side in sides] for sides in zip(*sizes, strict=True))
        return {"images": (1, 1, 1), "grid_height": span(rows), "grid_width": span(columns)}
    text = {"prompts": (1, 1, 2 * limits.max_batch), "tokens": (1, 32, MAX_TOKENS)}
    if stage == "encoder":
        return text
    text["rows"] = (1, 2, 2 * limits.max_batch)
    longest = max(len(schedules.schedule(name, limits.max_steps)) for name in schedules.LABELS)
    return text | {
        "evaluations": (1, min(len(schedules.schedule("heun", 28)), longest), longest),
        "images": (1, 1, limits.max_batch),
        "patches": span([width * height // PATCH**2 for width, height in sizes]),
    }


def toolchain(gpu_arch: str | None) -> Toolchain:
    """What would build engines for that architecture, or for this machine's GPU."""
    engine = toolchain_for(gpu_arch or find_gpu().arch)
    if engine.library != RTX:
        try:
            here = find_gpu().arch
        except BackendError:
            here = "no GPU"
        if here != engine.gpu_arch:
            raise BackendError(
                f"TensorRT {engine.version} builds only for the GPU that it runs on, and this machine has {here}, "
                f"not {engine.gpu_arch}; build there, "
                "or install tsubu's `rtx` extra and set TSUBU_TENSORRT=tensorrt_rtx"
            )
    return engine


def build_engine(graph: Path, plan: Path, axes: dict[str, Range], engine: Toolchain) -> None:
    """Strongly typed: every layer runs at the precision that the graph gives it. `plan` is named after its stage."""
    import polygraphy.config

    trt, rtx = libraries.tensorrt(), engine.library == RTX
    polygraphy.config.USE_TENSORRT_RTX = rtx  # read as its TensorRT back end is imported
    from polygraphy.backend import trt as loaders
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    loaders.util.TRT_LOGGER = error_logger(trt)
    quiet = G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1)
    with deferred_interrupt() as interrupted, quiet, nullcontext() if rtx else on_gpu():
        try:
            builder, network, parser = loaders.network_from_onnx_path(str(graph), strongly_typed=True)
            # Polygraphy's own configuration sets a timing cache, which makes TensorRT-RTX look for a GPU.
            config = builder.create_builder_config()
            config.progress_monitor = _until(interrupted, trt)
            for ranges in _profiles(plan.stem, axes, engine):
                profile = loaders.Profile()
                for tensor in map(network.get_input, range(network.num_inputs)):
                    profile.add(tensor.name, *zip(*_ranges(tensor, ranges), strict=True))
                config.add_optimization_profile(profile.to_trt(builder, network))
            config.clear_flag(trt.BuilderFlag.TF32)
            if resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None):
                config.set_preview_feature(resize, True)  # or small batches need the memory of the largest
            if rtx:
                config.num_compute_capabilities, cards = 1, trt.ComputeCapability
                config.set_compute_capability(getattr(cards, engine.gpu_arch.upper(), cards.CURRENT), 0)
                if plan.stem in LOOP.body:  # the builder then refuses an engine that a CUDA graph couldn't record
                    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            with nullcontext() if rtx else _keeping_timings(config, engine):
                plan.write_bytes(loaders.engine_bytes_from_network((builder, network, parser), config))
        except (PolygraphyException, TypeError) as error:  # TypeError: the bindings could not make a builder
            raise failure(f"build {graph.name}", "Try another --precision, or --backend cuda") from error


def forget_timings(engine: Toolchain) -> None:
    """Or the next build would choose the same kernels."""
    cache.forget(_timings_key(engine))


def _timings_key(engine: Toolchain) -> object:
    return "timings", engine


@contextmanager
def _keeping_timings(config: Any, engine: Toolchain) -> Iterator[None]:
    """TensorRT spends most of a build timing kernels. With what earlier builds found, it times only new layers."""
    entry = cache.fetch(_timings_key(engine))
    timings = config.create_timing_cache(bytes(entry[0]) if entry else b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):  # they are another card's
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    yield
    cache.store(_timings_key(engine), lambda: bytes(config.get_timing_cache().serialize()))


def _profiles(stage: str, axes: dict[str, Range], engine: Toolchain) -> list[dict[str, Range]]:
    """TensorRT chooses kernels for one shape of each profile. TensorRT-RTX does so for each shape that it meets."""
    if engine.library == RTX or stage != "step" or (most := axes["images"][2]) < _LEAST_BATCH:
        return [axes]
    batched = {"images": (_LEAST_BATCH, most, most), "rows": (1, 2 * most, 2 * most), "prompts": (1, most, 2 * most)}
    return [axes, axes | batched]


def _until(interrupted: Event, trt: Any) -> Any:
    """A progress monitor, which is the only way to stop a build."""

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None: ...

        def phase_finish(self, phase: str) -> None: ...

        def step_complete(self, phase: str, step: int) -> bool:
            return not interrupted.is_set()

    return Monitor()


def _ranges(tensor: Any, axes: dict[str, Range]) -> list[Range]:
    return [(size,) * 3 if size >= 0 else axes[tensor.get_dimension_name(i)] for i, size in enumerate(tensor.shape)]
