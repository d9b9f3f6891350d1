"""Builds TensorRT engines from the stage graphs."""

from collections.abc import Sequence

from tsubu_runtime.manifest import MAX_TOKENS, PATCH, Limits, Size, Stage

Range = tuple[int, int, int]
"""The smallest size of an axis, the one to tune for, and the largest."""


def axis_ranges(stage: Stage, sizes: Sequence[Size], limits: Limits) -> dict[str, Range]:
    """By the axis names of the graph's inputs. Engines are tuned for one picture in the first bucket."""

    def span(values: list[int]) -> Range:
        return min(values), values[0], max(values)

    if stage == "decoder":
        columns, rows = ([side // PATCH for side in sides] for sides in zip(*sizes, strict=True))
        return {"images": (1, 1, 1), "grid_height": span(rows), "grid_width": span(columns)}
    text = {"prompts": (1, 1, 2 * limits.max_batch), "tokens": (1, 32, MAX_TOKENS)}
    if stage == "encoder":
        return text
    text["rows"] = (1, 2, 2 * limits.max_batch)
    if stage == "conditioner":
        return text | {"evaluations": (1, 54, 2 * limits.max_steps)}
    return text | {"images": (1, 1, limits.max_batch), "patches": span([w * h // PATCH**2 for w, h in sizes])}
