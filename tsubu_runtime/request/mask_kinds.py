"""What a mask means. Programs save one as white on black, as white strokes on nothing, or as a sheet with holes.

Each function takes what `pictures.read` gave. Where two readings are plausible, the mask is refused.
"""

import numpy as np
from PIL import Image, ImageChops, ImageOps

from tsubu_runtime.errors import RequestError

_DARK, _HALF, _LIGHT = 32, 128, 224


def holes(picture: Image.Image) -> Image.Image | None:
    """White where it is more transparent than not, if it is so anywhere."""
    if picture.mode != "RGBA":
        return None
    marked = ImageOps.invert(picture.getchannel("A"))
    return marked if any(marked.histogram()[_HALF:]) else None


def repainted(mask: Image.Image) -> Image.Image:
    """Grey levels, where white means repaint."""
    grey, transparent = mask.convert("L"), holes(mask)
    if transparent is None:
        if _coloured_share(mask) > 0.05:
            raise _unclear("is in colour, like a picture")
        return grey
    alpha = mask.getchannel("A")
    solid = alpha.point(lambda level: 255 * (level >= _HALF))
    counts = np.array(grey.histogram(solid))
    if not counts.any():
        if alpha.getbbox():
            raise _unclear("has only strokes that are more than half transparent")
        return transparent
    shown, rim = np.flatnonzero(counts), _share_of_the_border(solid)
    is_a_picture = np.ptp(shown) >= 8 and counts[_DARK:_LIGHT].sum() >= 0.1 * counts.sum()
    as_strokes = shown[0] >= _HALF and rim <= 0.9
    as_a_sheet = (shown[-1] < _DARK or is_a_picture) and rim >= 0.1
    if as_strokes == as_a_sheet:
        raise _unclear("could mean its transparent part or its painted one")
    return ImageChops.darker(grey, alpha) if as_strokes else transparent


def _coloured_share(mask: Image.Image) -> float:
    red, green, blue = (mask.getchannel(name) for name in "RGB")
    chroma = ImageChops.lighter(ImageChops.difference(red, green), ImageChops.difference(green, blue))
    return sum(chroma.histogram()[_DARK:]) / (mask.width * mask.height)


def _share_of_the_border(solid: Image.Image) -> float:
    """A sheet reaches the border, and strokes mostly don't."""
    inside = np.asarray(solid)
    return float(np.mean(np.concatenate([inside[0], inside[-1], inside[:, 0], inside[:, -1]]) > 0))


def _unclear(problem: str) -> RequestError:
    return RequestError(f"the mask {problem}; paint what should change in white, on black", "mask_image")
