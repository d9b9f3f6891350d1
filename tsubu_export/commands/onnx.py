"""`tsubu-export onnx`."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from tsubu_export.commands import shared
from tsubu_export.errors import BuildError


def onnx(
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    graph: Annotated[
        Literal["dit", "encoder", "conditioner", "step", "decoder"],
        typer.Option(help="dit is the model card's five-input network; the others are tsubu's stages."),
    ] = "dit",
    precision: Literal["fp32", "fp16", "bf16"] = "fp32",
    model: shared.Model = "small",
    buckets: shared.Buckets = "all",
    source: shared.Source = None,
    revision: shared.Revision = None,
    snapshot: shared.Snapshot = None,
    vae: shared.Vae = None,
    vae_revision: shared.VaeRevision = None,
    key_map: shared.KeyMap = None,
    allow_missing_hashes: shared.AllowMissingHashes = False,
) -> None:
    """Writes one network as a single ONNX file, for a runtime of your own."""
    shared.require_export_extra()
    if file.exists():
        raise BuildError(f"{file} exists; remove it or name another file")
    from tsubu_export import graphs
    from tsubu_export.reference.models import Models
    from tsubu_export.release import ReleaseOptions, open_release

    sizes = shared.parse_buckets(buckets)
    options = ReleaseOptions(model, source, revision, snapshot, vae, key_map, sizes, vae_revision, allow_missing_hashes)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, "draft.onnx")
        graphs.make_graph(graph, Models(open_release(options)), graphs.Dialect(precision)).save(draft, one_file=True)
        draft.replace(file)
    typer.echo(file)
