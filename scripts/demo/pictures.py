"""The demo's world: the pictures that it learns from, and the pixel test of those that it makes. NumPy only."""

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

COLOUR_TOLERANCE = 0.2  # RGB distance in [0, 1] units; the closest two colours are 0.68 apart
MIN_BORDER = 0.95  # share of the border in the background's colour
MIN_OBJECT = 0.04  # share of the picture in the object's colour
MIN_EXPLAINED = 0.92  # share of the picture in either; the soft edge is in neither
MIN_OVERLAP = 0.85  # intersection over union with the best ideal shape


@dataclass(frozen=True)
class Scene:
    """What a picture shows. `read_scene` leaves a field None when the pixels don't settle it."""

    colour: str | None
    shape: str | None
    background: str | None

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.background} background"


SCENES = tuple(
    Scene(colour, shape, background)
    for shape in SHAPES
    for colour in COLOURS
    for background in COLOURS
    if colour != background
)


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


def draw(scene: Scene, width: int, height: int, rng: np.random.Generator, spread: float = 1) -> np.ndarray:
    """Float32 [height, width, 3] in [0, 1], with the shape at a random size and place, clear of the border.

    A `spread` below 1 keeps both nearer the middle of their ranges.
    """

    def between(low: float, high: float) -> float:
        inset = (1 - spread) * (high - low) / 2
        return rng.uniform(low + inset, high - inset)

    assert scene.colour and scene.shape and scene.background
    span = between(0.42, 0.66) * min(width, height)
    # The distances from the centroid to the bottom, the top and either side.
    below, above, beside = span / 2, span / 2, span / 2
    if scene.shape == "triangle":
        below, above, beside = 0.36 * span, 0.72 * span, 0.63 * span
    margin = 7
    x = between(beside + margin, width - 1 - beside - margin)
    y = between(above + margin, height - 1 - below - margin)
    alpha = coverage(scene.shape, x, y, AREAS[scene.shape] * below**2, width, height)
    front, back = (PALETTE[list(COLOURS).index(name)] for name in (scene.colour, scene.background))
    return back + alpha[..., None] * (front - back)


def read_shape(mask: np.ndarray) -> str | None:
    """The ideal shape of the same area and centroid that `mask` overlaps best, if it does so well."""
    rows, columns = np.nonzero(mask)
    overlaps = {}
    for shape in SHAPES:
        ideal = coverage(shape, columns.mean(), rows.mean(), len(rows), mask.shape[1], mask.shape[0]) > 0.5
        overlaps[shape] = (ideal & mask).sum() / (ideal | mask).sum()
    best = max(SHAPES, key=overlaps.__getitem__)
    return best if overlaps[best] >= MIN_OVERLAP else None


def read_scene(picture: np.ndarray) -> Scene:
    """The pixel test, which never sees the prompt. `picture` is [height, width, 3], uint8 or floats in [0, 1]."""
    pixels = picture / 255 if picture.dtype == np.uint8 else picture
    matches = np.linalg.norm(pixels[:, :, None] - PALETTE, axis=-1) < COLOUR_TOLERANCE  # [height, width, colour]
    border = np.concatenate([matches[0], matches[-1], matches[:, 0], matches[:, -1]]).mean(0)
    back = int(border.argmax())
    if border[back] < MIN_BORDER:
        return Scene(None, None, None)
    names = list(COLOURS)
    shares = matches.mean((0, 1))
    front = max((index for index in range(len(names)) if index != back), key=shares.__getitem__)
    if shares[front] < MIN_OBJECT or shares[front] + shares[back] < MIN_EXPLAINED:
        return Scene(None, None, names[back])
    return Scene(names[front], read_shape(matches[..., front]), names[back])


def colours_right(picture: np.ndarray, scene: Scene) -> bool:
    seen = read_scene(picture)
    return (seen.colour, seen.background) == (scene.colour, scene.background)
