"""`tsubu-run`: prompts to PNG files."""

import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from tsubu_runtime import console, png
from tsubu_runtime.bundle import Bundle, find_bundle
from tsubu_runtime.errors import RequestError
from tsubu_runtime.jobs import MAX_SEED, Job, Planner, parse_size, whole_number
from tsubu_runtime.manifest import MAX_TOKENS
from tsubu_runtime.outputs import Destination, file_stem
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.prompt_file import read_prompts

app = console.make_app()
logger = logging.getLogger("tsubu")


@app.command()
def run(
    prompt: Annotated[str | None, typer.Argument(help="What to draw.")] = None,
    engines: Annotated[Path | None, typer.Option(help="The bundle. Default: the best one under ./engines.")] = None,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, cuda, openvino or cpu.")] = "auto",
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, one of the bundle's buckets.")] = None,
    seed: Annotated[int | None, typer.Option(help="Picture i uses seed + i. Default: a random one.")] = None,
    steps: int = 28,
    cfg: Annotated[float, typer.Option(help="The guidance scale.")] = 4.0,
    negative_prompt: str = "",
    sampler: Annotated[str, typer.Option(help="heun, euler or multistep.")] = "heun",
    original_size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT of the original, before any crop.")] = None,
    crop_top: int = 0,
    crop_left: int = 0,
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
    prompts = [(f"{prompts_file}, line {n}: ", text) for n, text in read_prompts(prompts_file)] if prompts_file else []
    prompts = prompts or [("", prompt or "")]
    width, height = parse_size(size) if size is not None else (None, None)
    settings: dict[str, Any] = {
        "negative_prompt": negative_prompt,
        "width": width,
        "height": height,
        "num_inference_steps": steps,
        "guidance_scale": cfg,
        "num_images_per_prompt": count,
        "sampler": sampler,
        "original_size": None if original_size is None else parse_size(original_size)[::-1],
        "crops_coords_top_left": (crop_top, crop_left),
    }

    # Everything that can be refused is refused before the engines load.
    engines = engines or find_bundle()
    bundle = Bundle(engines)
    plan = Planner(bundle)
    first = plan("", seed=seed, **settings)[0]
    total = len(prompts) * count
    whole_number("seed", first.seed, 0, MAX_SEED - total + 1)
    _check_prompts(plan, [*prompts, ("--negative-prompt: ", negative_prompt)])
    destination = Destination(output)

    def jobs() -> Iterator[Job]:
        for index, (_, text) in enumerate(prompts):
            yield from plan(text, seed=first.seed + index * count, **settings)

    with Pipeline(bundle, backend) as pipe:
        console.errors.print(f"{engines} on {pipe.backend} ({pipe.precision}, {pipe.device}), seed {first.seed}")
        start = time.perf_counter()
        with _progress(-(-total // bundle.manifest.limits.max_batch) * steps, verbose) as after_step:
            for result in pipe.stream(jobs(), after_step=after_step):
                if verbose:
                    console.errors.print(", ".join(f"{stage} {t:.3f} s" for stage, t in result.timings.items()))
                for job, image in zip(result.jobs, result.images, strict=True):
                    typer.echo(destination.save(file_stem(job), png.encode(image)))
    console.errors.print(f"{total} picture{'s' * (total > 1)} in {time.perf_counter() - start:.1f} s")


@contextmanager
def _progress(total: int, verbose: bool) -> Iterator[Callable[[], None] | None]:
    if verbose:
        done = itertools.count(1)
        yield lambda: console.errors.print(f"step {next(done)}/{total}")
    elif console.errors.is_terminal:
        with Progress(console=console.errors, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("Sampling", total=total)
            yield lambda: bar.advance(task)
    else:
        yield None


def _check_prompts(plan: Planner, prompts: list[tuple[str, str]]) -> None:
    for place, text in prompts:
        try:
            dropped = plan.tokenize(text).dropped
        except RequestError as error:
            raise RequestError(f"{place}{error}") from None
        if dropped:
            logger.warning("%sthe prompt is truncated to %d tokens; %d were cut off", place, MAX_TOKENS - 1, dropped)


def main() -> None:
    console.launch(app)
