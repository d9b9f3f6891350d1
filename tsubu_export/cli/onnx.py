"""`tsubu-export onnx`."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from tsubu_export.cli import shared
from tsubu_export.cli.release_flags import ReleaseFlags, with_release_flags
from tsubu_export.errors import BuildError


@with_release_flags
def onnx(
    release: ReleaseFlags,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    graph: Annotated[
        Literal["dit", "encoder", "conditioner", "start", "step", "update", "decoder", "vae_encoder"],
        typer.Option(help="dit is the model card's five-input network; the others are tsubu's stages."),
    ] = "dit",
    precision: Annotated[Literal["fp32", "fp16", "bf16"], typer.Option(help="That of the matrix products.")] = "fp32",
    threads: shared.Threads = None,
) -> None:
    """Writes one network as a single ONNX file, for a runtime of your own."""
    shared.require_export_extra()
    if file.exists():
        raise BuildError(f"{file} exists; name another file")
    from tsubu_export import graphs
    from tsubu_export.proof.verdict import proven
    from tsubu_export.reference.models import Models
    from tsubu_export.release import open_release

    shared.limit_pytorch(threads)
    opened = open_release(release.options())
    with shared.progress() as report:
        models = Models(proven(opened, report))
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, "draft.onnx")
        graphs.make_graph(graph, models, graphs.Dialect(precision)).save(draft)
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            raise BuildError(f"{file} appeared while the graph was written; name another file") from None
        draft.replace(file)
    typer.echo(file)
