"""`tsubu-export bench`."""

from dataclasses import replace
from typing import Annotated, Literal

import typer

from tsubu_export.cli import release_flags, shared
from tsubu_runtime.cli.downloads import show_download
from tsubu_runtime.pipeline import PHASES
from tsubu_runtime.request.jobs import parse_size, whole_number

_PEERS = {"both": ("card", "expert"), "card": ("card",), "expert": ("expert",), "none": ()}


def bench(
    bundle: shared.BundleFolder,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, cuda, openvino or cpu.")] = "auto",
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. Default: the bundle's.")] = None,
    batch: Annotated[int, typer.Option(help="Pictures in each call.")] = 1,
    steps: Annotated[int, typer.Option(help="Heun steps.")] = 28,
    tolerance: Annotated[float | None, typer.Option(help="Of error control. Default: the bundle's.")] = None,
    long: Annotated[bool, typer.Option("--long", help="Prompts of 96 tokens.")] = False,
    negative: Annotated[bool, typer.Option("--negative", help="With a negative prompt.")] = False,
    suite: Annotated[
        bool, typer.Option("--suite", help="Also a non-square size, --long, --negative and batch 8.")
    ] = False,
    peers: Annotated[
        Literal["both", "card", "expert", "none"],
        typer.Option(help="card is the recipe as printed; expert is BF16 under torch.compile."),
    ] = "both",
    rounds: Annotated[int, typer.Option(help="Timed turns of each contender.")] = 3,
    source: release_flags.Source = None,
    vae: release_flags.Vae = None,
    key_map: release_flags.KeyMap = None,
    weights: release_flags.Weights = None,
    loras: release_flags.Loras = None,
    as_json: shared.Json = False,
) -> None:
    """Times prompt to pixels beside PyTorch, interleaved in one run."""
    shared.require_export_extra()
    opened = shared.open_bundle(bundle)
    manifest = opened.manifest
    sizes = [(bucket.width, bucket.height) for bucket in manifest.buckets]
    batch, rounds = whole_number("--batch", batch, 1, 256), whole_number("--rounds", rounds, 1, 1000)
    with shared.progress() as report:
        from tsubu_export.bench import run
        from tsubu_export.bench.contenders import Setup
        from tsubu_export.bench.workload import Workload

        first = Workload(parse_size(size) if size else sizes[0], batch, long, negative, steps, tolerance)
        others = [replace(first, size=sizes[-1]), replace(first, long=True), replace(first, negative=True)]
        workloads = list(dict.fromkeys([first, *others, replace(first, batch=8)] if suite else [first]))
        moved = {"source": source, "vae": vae, "key_map": key_map, "weights": weights, "loras": loras or None}
        setup = Setup(opened.address, backend, "cpu", moved)
        summary = run.bench(setup, workloads, _PEERS[peers], rounds, report, show_download)
    if as_json:
        shared.print_json(summary)
        return
    typer.echo(
        "{model} ({model_hash}) on {backend} {precision}, {device}, {cores} cores; PyTorch {torch}; ".format(**summary)
        + f"matrix rate {summary['matrix_rate'] / 1e12:.2f} TFLOP/s; medians of {rounds} rounds"
    )
    rows = [
        [
            r.workload,
            r.contender,
            f"{r.median:.3f} ({r.fastest:.3f}-{r.slowest:.3f})",
            f"{r.evaluations:.1f}",
            f"{r.ratio:.2f} ({r.ratio_to_all:.2f})",
            " / ".join(f"{r.stages.get(stage, 0):.3f}" for stage in PHASES),
            f"{r.matrix_share:.0%}",
            f"{r.psnr:.1f}",
            f"{r.peak_bytes / 2**30:.2f}" + ("" if r.gpu_bytes is None else f", GPU {r.gpu_bytes / 2**30:.2f}"),
            "" if r.cold_start is None else f"{r.cold_start:.1f}",
        ]
        for r in summary["results"]
    ]
    headings = ["case", "", "seconds", "evaluations", "x pipeline (x tolerance 0)", " / ".join(PHASES)]
    headings += ["matrix rate", "dB", "GiB", "cold start"]
    shared.print_table(headings, rows)
