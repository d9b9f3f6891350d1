"""`tsubu-export compare`."""

import io
from pathlib import Path
from typing import Annotated

import typer

from tsubu_export.cli import shared
from tsubu_export.comparison.run import Comparison
from tsubu_runtime.cli.jobs.job_file import JobFile
from tsubu_runtime.cli.jobs.settings import Settings
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.request.jobs import parse_size


def compare(
    bundles: Annotated[list[str], typer.Argument(help="The columns: folders that `build` wrote, or hf:// names.")],
    prompts_file: Annotated[Path, typer.Option(help="The rows: one prompt a line, .csv or .jsonl. - is the input.")],
    output: Annotated[str, typer.Option("-o", "--output", help="A .png file. Nothing is replaced.")] = "sheet.png",
    seed: Annotated[int, typer.Option(help="Row i uses seed + i, in every column.")] = 0,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. Default: the first bundle's.")] = None,
    steps: Annotated[int, typer.Option(help="Sampling steps.")] = 28,
    cfg: Annotated[float, typer.Option(help="The guidance scale.")] = 4.0,
    sampler: Annotated[str, typer.Option(help="heun, euler or multistep.")] = "heun",
    negative_prompt: Annotated[str, typer.Option(help="What to steer away from.")] = "",
    backend: Annotated[str, typer.Option(help="auto, tensorrt, cuda, openvino or cpu.")] = "auto",
    threads: shared.Threads = None,
) -> None:
    """Draws a labelled sheet of bundles against prompts, with the same seeds."""
    sides = None if size is None else parse_size(size)
    settings = Settings(negative_prompt=negative_prompt, seed=seed, size=sides, steps=steps, cfg=cfg, sampler=sampler)
    comparison = Comparison(list(map(shared.open_bundle, bundles)), JobFile(prompts_file), settings)
    destination, stream = Destination(output), io.BytesIO()
    with shared.progress() as report:
        comparison.draw(backend, threads, report).save(stream, "PNG", pnginfo=comparison.text())
    typer.echo(destination.save("sheet", stream.getvalue()))
