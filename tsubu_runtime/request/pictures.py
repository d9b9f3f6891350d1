"""Reads pictures as people have them. Pillow does the decoding."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tsubu_runtime.errors import RequestError
from tsubu_runtime.process.paths import expand_home

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
MAX_BYTES = 32 * 2**20
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
"""Some of Pillow's others start a program."""
_LABELS = {"image": "the image", "mask_image": "the mask"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation, what makes a picture upright."""

PictureLike = Image.Image | np.ndarray | str | os.PathLike[str] | bytes | BinaryIO


def check(source: Any, argument: str = "image") -> tuple[int, int]:
    """Refuses what a file's header can tell, without decoding it. Gives its size once it is upright."""
    with _opened(source, argument) as image:
        if isinstance(image, PngImagePlugin.PngImageFile) and image.fp and (exif := _exif_chunk(image.fp)):
            image.info["exif"] = exif
        sideways = image.format != "TIFF" and _orientation(image) > 4  # Pillow gives a TIFF's size upright already
        return image.size[::-1] if sideways else image.size


def read(source: Any, argument: str = "image") -> Image.Image:
    """Upright, in sRGB, and in the mode RGB, or RGBA if any of it is transparent."""
    with _opened(source, argument) as image:
        image.load()
        turn, profile = _TURNS.get(_orientation(image)), image.info.get("icc_profile")
        upright = image if turn is None else image.transpose(turn)
        if upright.mode.startswith(("I", "F")):
            upright = _shallow(upright, argument)
        alpha = upright.convert("RGBA").getchannel("A") if upright.has_transparency_data else None
        colours = _in_srgb(upright, profile)
        colours.info = {}  # its orientation and its profile are spent
        if alpha and alpha.getextrema() != (255, 255):
            colours.putalpha(alpha)
        return colours


def flattened(picture: Image.Image) -> Image.Image:
    """Of what `read` gave: RGB, on white."""
    if picture.mode == "RGB":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


@contextlib.contextmanager
def _opened(source: Any, argument: str) -> Iterator[Image.Image]:
    """What goes wrong inside it is taken for the picture's fault."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else _LABELS[argument]
    too_large = RequestError(f"{name} is past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down", argument)
    try:
        with contextlib.ExitStack() as files:
            if isinstance(source, np.ndarray):
                image = _from_array(source, argument)
            elif isinstance(source, Image.Image):
                image = source
            else:
                image = Image.open(_stream(source, name, argument, files), formats=_known_formats())
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if max(image.size) > MAX_SIDE:
                raise RequestError(f"{name} has a side past the limit of {MAX_SIDE} pixels; crop it", argument)
            if not image.width * image.height:
                raise RequestError(f"{name} has no pixels", argument)
            yield image
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(
            f"{name} is not a picture that tsubu reads; save it as PNG, JPEG or WebP", argument
        ) from None
    except Exception as error:  # Pillow's decoders share no narrower base
        if isinstance(error, OSError) and error.filename:
            raise RequestError(f"can't read {name}: {error.strerror}; check the path", argument) from error
        raise RequestError(f"{name} can't be decoded ({error}); copy it again, or save it as PNG", argument) from error


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _stream(source: Any, name: str, argument: str, files: contextlib.ExitStack) -> BinaryIO:
    if isinstance(source, str | os.PathLike):
        source = files.enter_context(expand_home(source).open("rb"))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not hasattr(source, "read"):
        raise RequestError(
            f"{argument} must be a PIL image, a NumPy array, a path or a file's bytes, not {type(source).__name__}",
            argument,
        )
    if not source.seekable():
        source = io.BytesIO(source.read(MAX_BYTES + 1))
    if source.seek(0, os.SEEK_END) > MAX_BYTES:
        raise RequestError(
            f"{name} is past the limit of {MAX_BYTES // 2**20} MiB; scale it down, or use JPEG", argument
        )
    source.seek(0)
    return source


def _orientation(image: Image.Image) -> int:
    """Like a viewer, this passes over EXIF that is damaged. `ImageOps.exif_transpose` fails on any mistyped tag."""
    try:
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # a PNG's own would decode it to look further
    except Exception:  # its parser's have no narrower base
        return 1
    return found if found in _TURNS else 1


def _exif_chunk(png: IO[bytes]) -> bytes | None:
    """It may follow the pixels, where Pillow finds it only by decoding them."""
    png.seek(8)
    while len(head := png.read(8)) == 8 and head[4:].isalpha():
        length = min(int.from_bytes(head[:4]), MAX_BYTES)
        if head[4:] == b"eXIf":
            return png.read(length)
        png.seek(length + 4, os.SEEK_CUR)
    return None


def _shallow(image: Image.Image, argument: str) -> Image.Image:
    """Deep greys in 8 bits. Pillow's own conversion would clip them at 255."""
    levels = np.asarray(image)
    if image.mode == "I" and (levels.min() < 0 or 0 < levels.max() <= 255 or levels.max() > 65535):
        raise RequestError(f"{_LABELS[argument]} has 32-bit levels of an unknown range; give it 8 or 16 bits", argument)
    grey = _from_array(levels if image.mode == "F" else levels.astype(np.uint16), argument)
    if "transparency" not in image.info:
        return grey
    return Image.merge("LA", [grey, Image.fromarray(levels != image.info["transparency"]).convert("L")])


def _from_array(array: np.ndarray, argument: str) -> Image.Image:
    levels = array[..., 0] if array.shape[2:] == (1,) else array
    if levels.ndim < 2 or levels.shape[2:] not in ((), (3,), (4,)) or not levels.size:
        raise RequestError(f"{argument} has shape {array.shape}; pass [H, W] or [H, W, 3], channels last", argument)
    if levels.dtype == np.uint16:
        levels = levels / np.float32(65535)
    if levels.dtype.kind in "bf" and levels.min() >= 0 and levels.max() <= 1:
        levels = np.rint(levels * np.float32(255)).astype(np.uint8)
    if levels.dtype != np.uint8:
        raise RequestError(f"{argument} must hold uint8, uint16, bool, or floats from 0 to 1", argument)
    return Image.fromarray(levels)


def _in_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    """A result has no colour profile. Like a viewer, this passes over one that is damaged or for another mode."""
    if image.mode in ("P", "PA", "RGBa"):  # Pillow warns of going straight from a palette with transparency
        image = image.convert("RGBA")
    plain = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    if embedded:
        from PIL import ImageCms

        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if "sRGB" not in ImageCms.getProfileDescription(profile):  # its variants would move some levels by one
                return (
                    ImageCms.profileToProfile(plain, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or plain
                )
    return plain.convert("RGB")
