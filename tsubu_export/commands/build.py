"""`tsubu-export build`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tsubu_export.commands import shared


def build(
    model: shared.Model = "small",
    buckets: shared.Buckets = "all",
    source: shared.Source = None,
    revision: shared.Revision = None,
    snapshot: shared.Snapshot = None,
    vae: shared.Vae = None,
    vae_revision: shared.VaeRevision = None,
    backend: Literal["auto", "tensorrt", "cuda", "openvino", "cpu"] = "auto",
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto",
    max_batch: Annotated[int, typer.Option(help="The most pictures that share one engine call.")] = 8,
    gpu_arch: Annotated[str | None, typer.Option(help="Build for another machine's GPU, such as sm89.")] = None,
    key_map: shared.KeyMap = None,
    allow_missing_hashes: shared.AllowMissingHashes = False,
    out: Annotated[Path | None, typer.Option(help="Default: engines/<model>.")] = None,
) -> None:
    """Builds a bundle, checks it against PyTorch and publishes it."""
    shared.require_export_extra()
    sizes, out = shared.parse_buckets(buckets), out or Path("engines", model)
    with shared.progress() as report:
        from tsubu_export.bundling import build as building
        from tsubu_export.release import ReleaseOptions

        release = ReleaseOptions(
            model, source, revision, snapshot, vae, key_map, sizes, vae_revision, allow_missing_hashes
        )
        manifest = building.build(building.BuildOptions(release, out, backend, precision, max_batch, gpu_arch), report)
        report("Published")
    target = manifest.targets[0]
    state = f"verified on {target.verified_on[0]}" if target.verified_on else "unverified until its first load"
    typer.echo(f"{out}: {model} for {target.backend} {target.precision}, {len(manifest.buckets)} buckets, {state}")
    typer.echo(f'Run it with: tsubu-run "your prompt" --engines {shlex.quote(str(out))}')
