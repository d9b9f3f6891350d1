"""What the user says about which release to open."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tsubu_export.errors import ReleaseError

MODELS = ("small", "base", "demo")

type Size = tuple[int, int]  # width, height
TrainedOn = Literal["release", "tsubu"]  # the release's own code, or tsubu's PyTorch model


@dataclass(frozen=True)
class ReleaseOptions:
    model: str = "small"
    source: str | None = None  # a folder or a hub id
    revision: str | None = None
    snapshot: int | None = None  # optimizer step; the newest when None
    vae: str | None = None  # a folder or a hub id
    key_map: Path | dict[str, Any] | None = None  # a file, or its content
    buckets: tuple[Size, ...] | None = None  # stands in for the release's list when that can't be read
    vae_revision: str | None = None
    allow_missing_hashes: bool = False  # a hash that is there must still match
    allow_untrained: bool = False  # skips the proof that the weights are read rightly
    allow_unproven: bool = False  # takes the best reading even if the proof fails
    weights: str | None = None  # a file that stands in for the snapshot's DiT
    loras: tuple[str, ...] = ()  # each is FILE|DIR[:SCALE]
    trained_on: TrainedOn | None = None  # for those whose names fit both models

    def __post_init__(self) -> None:
        loras = [self.loras] if isinstance(self.loras, str | os.PathLike) else self.loras
        object.__setattr__(self, "loras", tuple(map(os.fspath, loras)))
        object.__setattr__(self, "weights", self.weights and os.fspath(self.weights))
        if "" in (self.weights, *self.loras):  # it would name the working folder
            raise ReleaseError("--weights and --lora need a path, and one is empty; check the shell's variables")
