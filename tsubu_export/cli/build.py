"""`tsubu-export build`."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tsubu_export.cli import shared
from tsubu_export.cli.release_flags import ReleaseFlags, with_release_flags
from tsubu_runtime.cli.jobs.job_file import JobFile


@with_release_flags
def build(
    release: ReleaseFlags,
    backend: Annotated[
        Literal["auto", "tensorrt", "cuda", "openvino", "cpu"],
        typer.Option(help="auto takes the first of these that passes the check here."),
    ] = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "fp16", "bf16", "int8", "fp8"],
        typer.Option(help="auto takes the fastest that passes the check, but never eight bits: they change pictures."),
    ] = "auto",
    calibration_prompts: Annotated[
        Path | None, typer.Option(help="For eight bits: prompts like yours, as CSV, JSONL or one a line.")
    ] = None,
    min_psnr: Annotated[
        float | None, typer.Option(help="For eight bits: the dB that pictures must reach against FP32. Default: 30.")
    ] = None,
    max_batch: Annotated[int, typer.Option(help="The most pictures that share one engine call.")] = 8,
    gpu_arch: Annotated[str | None, typer.Option(help="Build for other machines' GPUs, such as sm86,sm89.")] = None,
    name: Annotated[
        str | None, typer.Option(help="In PNGs and /v1/models. Default: the model's, with + and each file of yours.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Default: engines/<name>.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Keep no target of the bundle in --out, and allow another model's.")
    ] = False,
    threads: shared.Threads = None,
) -> None:
    """Builds a bundle, checks it against PyTorch and publishes it."""
    shared.require_export_extra()
    with shared.progress() as report:
        from tsubu_export.bundling import build as building
        from tsubu_export.bundling import titles

        shared.limit_pytorch(threads)
        source = release.options()
        out = out or titles.default_folder(titles.title(source, name))
        prompts = (row.prompt or "" for row in JobFile(calibration_prompts)) if calibration_prompts else None
        options = building.BuildOptions(
            release=source,
            out=out,
            backend=backend,
            precision=precision,
            max_batch=max_batch,
            gpu_arch=gpu_arch,
            replace=replace,
            threads=threads,
            name=name,
            calibration_prompts=prompts,
            min_psnr=min_psnr,
        )
        manifest = building.build(options, report)
        report("Published")
    for target in [target for target in manifest.targets if not target.spare]:
        state = f"verified on {target.verified_on[0]}" if target.verified_on else "unverified until its first load"
        typer.echo(f"{out}: {manifest.model.name} for {target.label}, {len(manifest.buckets)} buckets, {state}")
    shared.print_costs(target for target in manifest.targets if not target.spare)
    typer.echo(_summary(manifest.model.proof or {}, tuned=bool(release.weights or release.loras)))
    typer.echo(f"Error control's default tolerance is {manifest.tolerance:g}")
    if manifest.guide:
        typer.echo(manifest.guide.about)
    typer.echo(f"Run it with: {shlex.join(['tsubu-run', manifest.examples[0], '--engines', str(out)])}")


def _summary(proof: dict[str, Any], tuned: bool) -> str:
    weights = "release's weights" if tuned else "weights"
    if proof["status"] != "proven":
        return f"Nothing proves that the {weights} are read rightly: {proof['reason']}"
    loss, unaided = proof["loss"], proof["loss_with_no_network"]
    return f"The {weights} denoise as read: their loss is {loss}, against {unaided} with no network"
