"""Lays a batch of jobs out as the rows that the conditioner and the step work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tsubu_runtime.bundle.tokenizer import Prompt
from tsubu_runtime.request.jobs import Job

TOKEN_MULTIPLE = 16
"""Text is padded to a multiple of this, so that a back end meets few distinct shapes."""


@dataclass(frozen=True)
class Rows:
    texts: list[Prompt]
    """The prompts of the leading rows. The remaining rows stand for the empty prompt."""
    micro: np.ndarray
    routing: dict[str, np.ndarray]
    """The loop's inputs that tie rows to images."""

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> "Rows":
        # At a guidance of 1 the negative row has no weight, and at 0 the positive row has none.
        positive = [(image, job.prompt if job.guidance else job.negative_prompt) for image, job in enumerate(jobs)]
        negative = [(image, job.prompt if job.guidance == 1 else job.negative_prompt) for image, job in enumerate(jobs)]
        rows = sorted(dict.fromkeys(positive + negative), key=lambda row: row[1].empty)
        with_text = max(1, sum(not prompt.empty for _, prompt in rows))  # a tensor can't be empty in every library
        routing = {
            "row_image": np.array([image for image, _ in rows], np.int32),
            "positive": np.array([rows.index(row) for row in positive], np.int32),
            "negative": np.array([rows.index(row) for row in negative], np.int32),
            "guidance": np.array([job.guidance for job in jobs], np.float32),
        }
        features = [job.framing.features() for job in jobs]
        return cls([prompt for _, prompt in rows[:with_text]], np.stack([features[i] for i, _ in rows]), routing)

    def text_inputs(self, encoded: Mapping[tuple[int, ...], np.ndarray]) -> dict[str, np.ndarray]:
        states = [encoded[prompt.ids] for prompt in self.texts]
        valid = [np.ones(len(state), np.float32) for state in states]
        return {"hidden": pad(states), "valid": pad(valid), "micro": self.micro}


def pad(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks them, with zeros on the right."""
    length = -(-max(map(len, sequences)) // TOKEN_MULTIPLE) * TOKEN_MULTIPLE
    batch = np.zeros((len(sequences), length, *sequences[0].shape[1:]), np.float32)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return batch


def to_patches(latents: np.ndarray) -> np.ndarray:
    """[B, C, 2h, 2w] to [B, h, w, 4C]."""
    batch, channels, height, width = latents.shape
    cells = latents.reshape(batch, channels, height // 2, 2, width // 2, 2).transpose(0, 2, 4, 1, 3, 5)
    return np.ascontiguousarray(cells).reshape(batch, height // 2, width // 2, 4 * channels)


def from_patches(patches: np.ndarray) -> np.ndarray:
    batch, height, width, _ = patches.shape
    cells = patches.reshape(batch, height, width, -1, 2, 2).transpose(0, 3, 1, 4, 2, 5)
    return np.ascontiguousarray(cells).reshape(batch, -1, 2 * height, 2 * width)
