"""A picture's predicted end, while it is being sampled."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from tsubu_runtime.bundle.manifest import PATCH
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling.rows import from_patches


@dataclass(frozen=True, eq=False)
class Preview:
    """It stays valid, and any thread may look at it. Its picture is made only when it is asked for."""

    job: Job
    done: int
    total: int
    """The steps of this picture."""
    _estimate: np.ndarray = field(repr=False)  # [N, 128]
    _colours: np.ndarray = field(repr=False)  # the manifest's `preview`

    @property
    def latent(self) -> np.ndarray:
        """[32, H/16, W/16]. `Pipeline.decode` gives it in full, once the call has ended."""
        framing = self.job.framing
        return from_patches(self._estimate.reshape(1, framing.height // PATCH, framing.width // PATCH, -1))[0].copy()

    @cached_property
    def image(self) -> Image.Image:
        """A quarter of the picture's width and height."""
        (_, height, width), (_, down, across, _) = (latent := self.latent).shape, self._colours.shape
        # Unlike a matrix product, this wakes no BLAS threads to spin beside the step's.
        cells = np.einsum("cn,ck->nk", latent.reshape(len(latent), -1), self._colours[:-1].reshape(len(latent), -1))
        cells = cells.reshape(height, width, down, across, 3) + self._colours[-1]
        pixels = cells.transpose(0, 2, 1, 3, 4).reshape(height * down, width * across, 3)
        return Image.fromarray(np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8))
