"""`tsubu-run`: prompts to PNG files."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tsubu_runtime import png
from tsubu_runtime.bundle.folder import Bundle, find_bundle
from tsubu_runtime.bundle.manifest import MAX_TOKENS
from tsubu_runtime.bundle.tokenizer import Prompt
from tsubu_runtime.cli import console
from tsubu_runtime.cli.downloads import show_download
from tsubu_runtime.cli.outputs import Destination, file_stem
from tsubu_runtime.cli.progress import Report
from tsubu_runtime.cli.prompt_file import PromptFile
from tsubu_runtime.errors import RequestError
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.request.jobs import MAX_SEED, Job, Planner, parse_size, whole_number

_READ_AHEAD = 1000
"""Prompts whose truncation is reported before the first picture. That of later ones is reported in their turn."""

app = console.make_app()
logger = logging.getLogger("tsubu")


@app.command()
def run(
    prompt: Annotated[str | None, typer.Argument(help="What to draw.")] = None,
    engines: console.Engines = None,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, cuda, openvino or cpu.")] = "auto",
    threads: Annotated[int | None, typer.Option(help="The most cores to use. Default: all that it may.")] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, one of the bundle's buckets.")] = None,
    seed: Annotated[int | None, typer.Option(help="Picture i uses seed + i. Default: a random one.")] = None,
    steps: Annotated[int, typer.Option(help="Sampling steps. Fewer are faster and rougher.")] = 28,
    cfg: Annotated[float, typer.Option(help="The guidance scale. Higher follows the prompt more closely.")] = 4.0,
    negative_prompt: Annotated[str, typer.Option(help="What to steer away from.")] = "",
    sampler: Annotated[str, typer.Option(help="heun, euler or multistep.")] = "heun",
    tolerance: Annotated[
        float | None, typer.Option(help="Lets heun skip evaluations: 0 none, 1 all. Default: the bundle's.")
    ] = None,
    original_size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT of the original, before any crop.")] = None,
    crop_top: Annotated[int, typer.Option(help="Pixels cut from the top of the resized original.")] = 0,
    crop_left: Annotated[int, typer.Option(help="Pixels cut from the left of the resized original.")] = 0,
    count: Annotated[int, typer.Option("-n", "--count", help="Pictures for each prompt.")] = 1,
    prompts_file: Annotated[Path | None, typer.Option(help="UTF-8 text, one prompt a line.")] = None,
    output: Annotated[
        str, typer.Option("-o", "--output", help="A .png file or a folder. Nothing is replaced.")
    ] = "outputs",
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Print each step and the time of each stage.")
    ] = False,
    version: console.Version = False,
) -> None:
    """Makes pictures from a prompt, and prints the path of each."""
    if (prompt is None) == (prompts_file is None):
        raise RequestError('give either a prompt, as in `tsubu-run "a red fox"`, or --prompts-file')
    prompts = PromptFile(prompts_file) if prompts_file else [(1, prompt or "")]
    width, height = parse_size(size) if size is not None else (None, None)
    settings: dict[str, Any] = {
        "negative_prompt": negative_prompt,
        "width": width,
        "height": height,
        "num_inference_steps": steps,
        "guidance_scale": cfg,
        "num_images_per_prompt": count,
        "sampler": sampler,
        "tolerance": tolerance,
        "original_size": None if original_size is None else parse_size(original_size)[::-1],
        "crops_coords_top_left": (crop_top, crop_left),
    }

    # Everything that can be refused is refused before the engines load.
    engines = engines or str(find_bundle())
    bundle = Bundle(engines, progress=show_download)
    plan = Planner(bundle)
    first = plan("", seed=seed, **settings)[0]
    total = len(prompts) * count
    whole_number("seed", first.seed, 0, MAX_SEED - total + 1)
    _report_truncation("--negative-prompt: ", first.negative_prompt)
    _check_prompts(plan, prompts_file, itertools.islice(prompts, _READ_AHEAD))
    if isinstance(prompts, PromptFile):
        _check_prompts(plan, prompts_file, prompts.longer_than(bundle.manifest.limits.max_prompt_characters))
    destination = Destination(output)

    def jobs() -> Iterator[Job]:
        for index, (line, text) in enumerate(prompts):
            planned = plan(text, seed=first.seed + index * count, **settings)
            if index >= _READ_AHEAD:
                _report_truncation(_place(prompts_file, line), planned[0].prompt)
            yield from planned

    bundle.expected_size = first.framing.width, first.framing.height
    with Pipeline(bundle, backend, threads) as pipe:
        console.errors.print(f"{engines} on {pipe.backend} ({pipe.precision}, {pipe.device}), seed {first.seed}")
        with Report(total, bundle.manifest.limits.max_batch, steps, verbose) as report:
            for result in pipe.stream(jobs(), after_step=report.step):
                report.timings(result.timings, result.evaluations)
                for job, image in zip(result.jobs, result.images, strict=True):
                    report.save(partial(destination.save, file_stem(job), png.encode(image)))


def _check_prompts(plan: Planner, file: Path | None, prompts: Iterable[tuple[int, str]]) -> None:
    for line, text in prompts:
        try:
            _report_truncation(_place(file, line), plan.tokenize(text))
        except RequestError as error:
            raise RequestError(f"{_place(file, line)}{error}", error.argument) from None


def _place(file: Path | None, line: int) -> str:
    return f"{file}, line {line}: " if file else ""


def _report_truncation(place: str, prompt: Prompt) -> None:
    if prompt.dropped:
        logger.warning("%sthe prompt is truncated to %d tokens; %d were cut off", place, MAX_TOKENS - 1, prompt.dropped)
