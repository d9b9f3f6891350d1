"""The options that choose and open a release, declared once for all the subcommands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tsubu_runtime.request.jobs import parse_size

if TYPE_CHECKING:
    from tsubu_export.release import ReleaseOptions

Source = Annotated[str | None, typer.Option(help="The release: a folder or a hub id. Default: the hub's.")]
Vae = Annotated[str | None, typer.Option(help="A folder or a hub id. Default: the one that the release pins.")]
KeyMap = Annotated[Path | None, typer.Option(help="JSON that gives tensors their roles, or leaves them out.")]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="Your own DiT, as safetensors.")]
Loras = Annotated[
    list[str] | None,
    typer.Option("--lora", metavar="FILE|DIR[:SCALE]", help="An adapter to merge. Repeat it for more."),
]


@dataclass(frozen=True)
class ReleaseFlags:
    model: Annotated[Literal["small", "base", "demo"], typer.Option(help="demo is a toy that ships with tsubu.")] = (
        "small"
    )
    buckets: Annotated[str, typer.Option(help="all, or sizes such as 512x512,640x384.")] = "all"
    source: Source = None
    revision: Annotated[str | None, typer.Option(help="The release's hub revision.")] = None
    snapshot: Annotated[int | None, typer.Option(help="The EMA snapshot's step. Default: the newest.")] = None
    weights: Weights = None
    loras: Loras = None
    trained_on: Annotated[
        Literal["release", "tsubu"] | None,
        typer.Option(help="Whose PyTorch model --weights and --lora come from. Needed only when the build asks."),
    ] = None
    vae: Vae = None
    vae_revision: Annotated[str | None, typer.Option(help="The VAE's hub revision.")] = None
    key_map: KeyMap = None
    allow_missing_hashes: Annotated[
        bool, typer.Option("--allow-missing-hashes", help="Go on where integrity.json has no hash for the weights.")
    ] = False
    allow_untrained: Annotated[
        bool, typer.Option("--allow-untrained", help="Skip the proof that the weights are read rightly.")
    ] = False
    allow_unproven: Annotated[
        bool, typer.Option("--allow-unproven", help="Take the best reading of the weights even if the proof fails.")
    ] = False

    def options(self) -> "ReleaseOptions":
        """This imports PyTorch."""
        from tsubu_export.release import ReleaseOptions

        text = self.buckets.strip()
        sizes = None if text.lower() == "all" else tuple(map(parse_size, text.rstrip(",").split(",")))
        values: dict[str, Any] = vars(self) | {"buckets": sizes, "loras": tuple(self.loras or ())}
        return ReleaseOptions(**values)


def with_release_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `ReleaseFlags` in place of the command's first parameter."""
    _, *own = inspect.signature(command).parameters.values()
    flags = inspect.signature(ReleaseFlags).parameters.values()
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*flags, *own)]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(ReleaseFlags(**{flag.name: arguments.pop(flag.name) for flag in fields(ReleaseFlags)}), **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
