"""`tsubu-export verify`."""

import dataclasses
from collections import defaultdict
from typing import Annotated

import typer

from tsubu_export.cli import release_flags, shared
from tsubu_export.errors import VerificationError
from tsubu_runtime import png
from tsubu_runtime.cli.outputs import Destination


def verify(
    bundle: shared.BundleFolder,
    backend: Annotated[str, typer.Option(help="One back end, or all that this machine has.")] = "all",
    sheet: Annotated[str | None, typer.Option(help="A .png of reference, result and difference.")] = None,
    source: release_flags.Source = None,
    vae: release_flags.Vae = None,
    key_map: release_flags.KeyMap = None,
    weights: release_flags.Weights = None,
    loras: release_flags.Loras = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Compares every stage and whole pictures with FP32 PyTorch, in every bucket."""
    shared.require_export_extra()
    opened, destination = shared.open_bundle(bundle), Destination(sheet) if sheet else None
    with shared.progress() as report:
        from tsubu_export.bundling import provenance
        from tsubu_export.verify import pictures, run

        shared.limit_pytorch(threads)
        models = provenance.reopen(
            opened, source=source, vae=vae, key_map=key_map, weights=weights, loras=loras or None
        )
        verdict = run.verify(opened, models, backend, report, threads)
    saved = destination.save("sheet", png.encode(pictures.sheet(verdict.pictures))) if destination else None

    if as_json:
        findings = [dataclasses.asdict(finding) | {"passed": finding.passed} for finding in verdict.findings]
        shared.print_json({"passed": verdict.passed, "findings": findings, "skipped": verdict.skipped, "sheet": saved})
    else:
        groups = defaultdict(list)
        for finding in verdict.findings:
            groups[f"{finding.backend} {finding.precision}", finding.stage].append(finding)
        rows = []
        for key, group in sorted(groups.items(), key=lambda item: item[0][0]):
            worst = max(group, key=lambda finding: finding.distance / finding.limit)
            figure = f"{worst.distance:.1e}" + ("" if worst.psnr is None else f" ({worst.psnr:.1f} dB)")
            result = "ok" if all(group) else "WRONG"
            rows.append([*key, len(group), f"{worst.output}: {worst.case}", figure, f"{worst.limit:.1e}", result])
        shared.print_table(["back end", "stage", "checks", "nearest to its limit", "distance", "limit", ""], rows)
        for name, reason in verdict.skipped.items():
            typer.echo(f"{name} was not checked: {reason}")
        if saved:
            typer.echo(saved)
    if failures := [finding for finding in verdict.findings if not finding.passed]:
        raise VerificationError(f"{len(failures)} checks failed. First, {failures[0]}. Rebuild at another --precision")
