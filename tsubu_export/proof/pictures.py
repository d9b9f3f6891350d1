"""Draws captioned pictures: one coloured shape on a plain background."""

import math
from dataclasses import dataclass

import numpy as np

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 80, 220),
    "yellow": (245, 215, 40),
    "white": (245, 245, 245),
    "black": (20, 20, 20),
}
PALETTE = np.array(list(COLOURS.values()), dtype=np.float32) / 255

# Each shape's area when its centre is one unit from its sides.
AREAS = {"circle": math.pi, "square": 4.0, "triangle": 3 * math.sqrt(3)}
SHAPES = tuple(AREAS)
DEMO_SPREAD = 0.15
"""The `spread` of the pictures that the demo learns to draw."""


@dataclass(frozen=True)
class Scene:
    """What a picture shows. A field is None where that is unknown."""

    colour: str | None
    shape: str | None
    background: str | None

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.background} background"


def coverage(shape: str, x: float, y: float, area: float, width: int, height: int) -> np.ndarray:
    """[height, width]: how much of each pixel the upright shape with its centroid at (x, y) covers."""
    dx = np.abs(np.arange(width, dtype=np.float32) - x)
    dy = np.arange(height, dtype=np.float32)[:, None] - y
    if shape == "circle":
        distance = np.hypot(dx, dy)
    elif shape == "square":
        distance = np.maximum(dx, np.abs(dy))
    else:
        distance = np.maximum(dy, (math.sqrt(3) * dx - dy) / 2)
    return np.clip(math.sqrt(area / AREAS[shape]) - distance + 0.5, 0, 1)


def place(shape: str, width: int, height: int, rng: np.random.Generator, spread: float = 1) -> np.ndarray:
    """The coverage [height, width] of the shape at a random size and place, clear of the border.

    A `spread` below 1 keeps both nearer the middle of their ranges.
    """

    def between(low: float, high: float) -> float:
        inset = (1 - spread) * (high - low) / 2
        return rng.uniform(low + inset, high - inset)

    span = between(0.42, 0.66) * min(width, height)
    # The distances from the centroid to the bottom, the top and either side.
    below, above, beside = span / 2, span / 2, span / 2
    if shape == "triangle":
        below, above, beside = 0.36 * span, 0.72 * span, 0.63 * span
    margin = min(7, min(width, height) / 12)
    x = between(beside + margin, width - 1 - beside - margin)
    y = between(above + margin, height - 1 - below - margin)
    return coverage(shape, x, y, AREAS[shape] * below**2, width, height)


def draw(scene: Scene, width: int, height: int, rng: np.random.Generator, spread: float = 1) -> np.ndarray:
    """Float32 [height, width, 3] in [0, 1]."""
    assert scene.colour and scene.shape and scene.background
    alpha = place(scene.shape, width, height, rng, spread)
    front, back = (PALETTE[list(COLOURS).index(name)] for name in (scene.colour, scene.background))
    return back + alpha[..., None] * (front - back)
