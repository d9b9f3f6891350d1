"""What a picture is made from, in the words of the command and of job files."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request import pictures


class Settings(NamedTuple):
    """None leaves the choice to a row or to the bundle."""

    prompt: str | None = None
    negative_prompt: str = ""
    seed: int | None = None
    size: Size | None = None
    steps: int = 28
    cfg: float = 4.0
    sampler: str = "heun"
    tolerance: float | None = None
    original_size: Size | None = None
    crop_top: int = 0
    crop_left: int = 0
    image: Path | None = None
    mask: Path | None = None
    strength: float | None = None

    def arguments(self) -> dict[str, Any]:
        """For a `Planner`."""
        width, height = self.size or (None, None)
        return {
            "prompt": self.prompt or "",
            "negative_prompt": self.negative_prompt,
            "seed": self.seed,
            "width": width,
            "height": height,
            "num_inference_steps": self.steps,
            "guidance_scale": self.cfg,
            "sampler": self.sampler,
            "tolerance": self.tolerance,
            "original_size": self.original_size and self.original_size[::-1],
            "crops_coords_top_left": (self.crop_top, self.crop_left),
            "image": self.image,
            "mask_image": self.mask,
            "strength": self.strength,
        }


@functools.lru_cache(maxsize=4096)
def size_of_picture(path: Path, argument: str) -> Size:
    """Once it is upright. Only its header is read, and checked."""
    if path.is_fifo():
        raise RequestError(f"{path} is a pipe, which can be read only once; save the picture as a file", argument)
    return pictures.check(path, argument)
