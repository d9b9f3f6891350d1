"""From the size that a client asks for to a bucket, and back."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from tsubu_runtime import png
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.errors import RequestError
from tsubu_runtime.request.edits import nearest_bucket
from tsubu_runtime.request.jobs import format_sizes, parse_size
from tsubu_runtime.serve.errors import Refusal

MAX_SIDE = 2048  # admits each of OpenAI's standard sizes


def accept(text: str, buckets: Sequence[Size], fit_sizes: bool) -> Size:
    """The size of the pictures in the reply."""
    try:
        size = buckets[0] if text == "auto" else parse_size(text)
    except RequestError as error:
        raise Refusal(400, "invalid_value", str(error), "size") from None
    can_fit = all(1 <= side <= MAX_SIDE for side in size)
    if size in buckets or (fit_sizes and can_fit):
        return size
    if fit_sizes:
        remedy = f", or keep each side from 1 to {MAX_SIDE}"
    else:
        remedy = ", or start the server with --fit-sizes to have the nearest one resized" if can_fit else ""
    message = f"this bundle has no {format_sizes([size])} bucket; choose from {format_sizes(buckets)}{remedy}"
    raise Refusal(400, "invalid_value", message, "size")


def following(image: Size, buckets: Sequence[Size], fit_sizes: bool) -> Size:
    """What `auto` means for an edit. Where it can, that is the image's own size, so that kept pixels stay exact."""
    if not fit_sizes:
        return nearest_bucket(image, buckets)
    return image if max(image) <= MAX_SIDE else within(image, (MAX_SIDE, MAX_SIDE))


def within(shape: Size, frame: Size) -> Size:
    """The largest size of that shape that the frame holds."""
    scale = min(frame[0] / shape[0], frame[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def fit(image: Image.Image, size: Size) -> Image.Image:
    """Resized to cover `size`, and cropped in the middle. It keeps the parameters that make it again."""
    if image.size == size:
        return image
    fitted = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    return png.to_image(np.asarray(fitted, np.float32) / 255, image.info.get("parameters", ""))
