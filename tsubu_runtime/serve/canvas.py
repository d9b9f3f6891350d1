"""An upload as an edit at the reply's size, and the way from there to a bucket and back."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from tsubu_runtime import png
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.request import mask_kinds, pictures
from tsubu_runtime.request.edits import Edit, make_edits
from tsubu_runtime.sampling import masks
from tsubu_runtime.serve import sizes

_FRINGE = 3
"""Pixels around a hole that resizing or a soft eraser leaves partly transparent."""


def own_mask(picture: Image.Image) -> Image.Image | None:
    """An image's holes, unless they are as slight as a screenshot's rounded corners."""
    if (holes := mask_kinds.holes(picture)) is None:
        return None
    inner = ImageOps.crop(holes, min(holes.size) // 20)
    telling = any(inner.histogram()[128:]) or sum(holes.histogram()[128:]) >= 0.01 * holes.width * holes.height
    return holes if telling else None


def read_mask(content: bytes) -> Image.Image:
    """White where to repaint. For OpenAI's clients that is where it is transparent, whatever the colours."""
    mask = pictures.read(content, "mask_image")
    return mask_kinds.holes(mask) or mask_kinds.repainted(mask)


def prepare(picture: Image.Image, mask: Image.Image | None, strength: float | None, size: Size) -> Edit:
    (edit,) = make_edits(pictures.flattened(picture), mask, strength, 1, [size])
    if edit.mask is None or picture.mode != "RGBA":
        return edit
    # The new picture fades into the old one at the mask's edge, so a hole left white would show as a pale rim.
    fitted = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    near = np.asarray(Image.fromarray(edit.mask).convert("L").filter(ImageFilter.BoxBlur(_FRINGE))) > 0
    to_fill = near & (np.asarray(fitted.getchannel("A")) < 255)
    return replace(edit, pixels=np.where(to_fill[..., None], np.asarray(_filled(fitted).convert("RGB")), edit.pixels))


def to_bucket(edit: Edit, bucket: Size) -> Edit:
    """Scaled to lie within the bucket, with its edges continued. A crop would lose part of what is to be repainted."""
    if edit.size == bucket:
        return edit
    left, top, right, bottom = _place(edit.size, bucket)
    inner, margins = (right - left, bottom - top), ((top, bucket[1] - bottom), (left, bucket[0] - right))
    scaled = Image.fromarray(edit.pixels).resize(inner, Image.Resampling.LANCZOS)
    pixels = np.pad(np.asarray(scaled), (*margins, (0, 0)), "edge")
    if edit.mask is None:
        return replace(edit, pixels=pixels)
    shares = Image.fromarray(edit.mask.astype(np.float32)).resize(inner, Image.Resampling.BOX)
    return replace(edit, pixels=pixels, mask=np.pad(np.asarray(shares) > 0, margins, "edge"))


def from_bucket(drawn: Image.Image, edit: Edit) -> Image.Image:
    """Undoes `to_bucket`, and puts the upload's own pixels back outside the mask."""
    scaled = drawn.crop(_place(edit.size, drawn.size)).resize(edit.size, Image.Resampling.LANCZOS)
    return png.to_image(masks.paste(np.asarray(scaled, np.float32) / 255, edit), drawn.info.get("parameters", ""))


def _place(size: Size, bucket: Size) -> tuple[int, int, int, int]:
    width, height = sizes.within(size, bucket)
    left, top = (bucket[0] - width) // 2, (bucket[1] - height) // 2
    return left, top, left + width, top + height


def _filled(picture: Image.Image) -> Image.Image:
    """RGBA made opaque with the colours around each hole, which ever smaller copies carry inwards."""
    if picture.size == (1, 1):
        return pictures.flattened(picture).convert("RGBA")
    half = picture.reduce(2)
    half.putalpha(half.getchannel("A").point(lambda level: 255 * (level >= 32)))
    return Image.alpha_composite(_filled(half).resize(picture.size, Image.Resampling.BILINEAR), picture)
