"""Pictures and masks as people have them give what clean ones give."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, ImageFilter, ImageOps

from tsubu_export.verify.collage import collage
from tsubu_runtime import RequestError
from tsubu_runtime.request import pictures
from tsubu_runtime.request.edits import make_edits

BUCKETS = [(128, 128), (160, 96), (96, 160)]
CLEAN = Image.fromarray(collage((160, 96), 0))
GREY = CLEAN.convert("L")
MASK = Image.new("L", CLEAN.size)
MASK.paste(255, (96, 16, 160, 64))


def edit(image, mask=None):
    return make_edits(image, mask, None, 1, BUCKETS)[0]


def saved(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def flat(level):
    return Image.new("L", CLEAN.size, level)


def with_alpha(image, alpha):
    return Image.merge(image.mode + "A", [*image.split(), alpha])


def turned(image, orientation):
    """As a camera stores it."""
    undo = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image.transpose(Image.Transpose[undo]), "JPEG", exif=exif, quality=100, subsampling=0)


def profile(exchange_red_and_blue):
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if not exchange_red_and_blue:
        return data
    data = data.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return data.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))


def linear_grey_profile():
    data = bytearray(profile(True).replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC"))
    curve = data.index(b"para")
    data[curve + 8 : curve + 16] = struct.pack(">HHI", 0, 0, 2**16)  # a gamma of 1
    return bytes(data)


DEEP = np.asarray(GREY).astype(np.uint16) * 257
ON_WHITE = Image.composite(CLEAN, Image.new("RGB", CLEAN.size, "white"), MASK)
PICTURES = {
    **{f"EXIF {number}": (turned(CLEAN, number), CLEAN, 4) for number in (2, 3, 5, 6, 8)},
    **{kind: (saved(CLEAN, kind, lossless=True), CLEAN, 0) for kind in ("PNG", "WEBP", "TIFF", "BMP", "PPM")},
    "opened, with EXIF": (Image.open(io.BytesIO(turned(CLEAN, 6))), CLEAN, 4),
    "palette": (saved(CLEAN.quantize()), CLEAN, 0),
    "animated": (saved(CLEAN.quantize(), "GIF", save_all=True, append_images=[GREY]), CLEAN, 0),
    "grey": (saved(GREY), GREY, 0),
    "CMYK": (saved(CLEAN.convert("CMYK"), "JPEG", quality=100), CLEAN, 4),
    **{f"16-bit {kind}": (saved(Image.fromarray(DEEP), kind), GREY, 0) for kind in ("PNG", "TIFF", "PPM")},
    "float TIFF": (saved(Image.fromarray(DEEP / np.float32(65535)), "TIFF"), GREY, 0),
    "opaque alpha": (saved(CLEAN.convert("RGBA")), CLEAN, 0),
    "transparent": (saved(with_alpha(CLEAN, MASK)), ON_WHITE, 0),
    "transparent palette": (saved(with_alpha(CLEAN, MASK).quantize()), ON_WHITE, 24),
    "sRGB profile": (saved(CLEAN, icc_profile=profile(False)), CLEAN, 0),
    "other profile": (saved(Image.merge("RGB", CLEAN.split()[::-1]), icc_profile=profile(True)), CLEAN, 1),
    "grey profile": (saved(flat(128), icc_profile=linear_grey_profile()), flat(188), 1),
    "16 bits, transparent": (saved(Image.fromarray(DEEP * 0 + 300), transparency=300), flat(255), 0),
    "damaged profile": (saved(CLEAN, icc_profile=b"nonsense"), CLEAN, 0),
    "stream": (io.BytesIO(saved(CLEAN)), CLEAN, 0),
    "floats, as output_type np": (np.asarray(CLEAN)[None] / np.float32(255), CLEAN, 0),
    "strided array": (np.asfortranarray(CLEAN), CLEAN, 0),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_is_read_as_it_looks(name):
    source, wanted, levels = PICTURES[name]
    for each in (source, pictures.read(source[0] if name.startswith("floats") else source)):
        assert np.abs(edit(each).pixels - np.asarray(wanted.convert("RGB"), int)).max() <= levels


HOLE = ImageOps.invert(MASK)
SOFT = Image.blend(MASK, MASK.filter(ImageFilter.GaussianBlur(2)), 0.5)
MASKS = {
    "bits": saved(MASK.convert("1")),
    "JPEG, turned": turned(MASK, 6),
    "16 bits": saved(Image.fromarray(np.asarray(MASK).astype(np.uint16) * 257)),
    "opaque RGBA": saved(MASK.convert("RGBA")),
    "half the size": MASK.reduce(2),
    "stretched": MASK.resize((640, 192), Image.Resampling.NEAREST),
    "white strokes on nothing": saved(with_alpha(Image.new("L", MASK.size, 255), MASK)),
    "white strokes on black nothing": saved(with_alpha(MASK.convert("RGB"), MASK)),
    "soft strokes, as pasted through themselves": saved(with_alpha(SOFT, SOFT)),
    "soft, and all but opaque": saved(with_alpha(SOFT, Image.new("L", MASK.size, 254))),
    "only alpha": saved(with_alpha(Image.new("RGB", MASK.size), HOLE)),
    "the picture with a hole": saved(with_alpha(CLEAN, HOLE)),
    "bool": np.asarray(MASK) > 0,
    "floats": np.asarray(MASK)[..., None] / 255,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_read_as_it_is_meant(name):
    assert np.array_equal(edit(CLEAN, MASKS[name]).mask, np.asarray(MASK) > 0)


@settings(max_examples=30)
@given(st.integers(100, 900), st.integers(100, 900), st.sampled_from([0.5, 1, 3]))
def test_a_mask_is_cropped_with_its_picture(width, height, scale):
    picture = Image.new("L", (width, height))
    picture.paste(255, (width // 2 - 9, 0, width, height // 2 + 9))
    made = edit(picture, picture.resize((round(width * scale), round(height * scale))))
    shapes = [abs(np.log(width / height * bucket[1] / bucket[0])) for bucket in BUCKETS]
    assert shapes[BUCKETS.index(made.size)] == pytest.approx(min(shapes))
    assert (made.mask != (made.pixels[..., 0] > 127)).sum() <= sum(made.size)


def header_of(width, height):
    """A PNG with no pixels, so that decoding it could only fail."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(CLEAN)[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (header_of(8001, 8000), "limit of 64 megapixels"),
        (header_of(60000, 60000), "limit of 64 megapixels"),
        (header_of(1, 70000), "a side past the limit of 65535"),
        (saved(CLEAN)[:300], "the image can't be decoded .*truncated"),
        (b"", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (Path("absent.png"), "can't read absent.png: No such file"),
        (Path(), "Is a directory"),
        (7, "must be a PIL image"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (GREY.convert("I"), "unknown range"),
        (np.zeros((3, 96, 160), np.uint8), "channels last"),
        (np.full((8, 8, 3), 255.0), "floats from 0 to 1"),
        (np.full((8, 8, 3), np.nan), "floats from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_named(source, message):
    with pytest.raises(RequestError, match=message) as refusal:
        edit(source)
    assert refusal.value.argument == "image"


def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path):
    with (path := tmp_path / "caf\u00e9.png").open("wb") as stream:
        stream.write(saved(CLEAN))
        stream.truncate(pictures.MAX_BYTES)
    assert edit(str(path)).size == pictures.check(path) == (160, 96)
    with pytest.raises(RequestError, match="the mask is past the limit of 32 MiB"):
        edit(CLEAN, path.read_bytes() + b"\0")


DISC = Image.new("L", MASK.size)
ImageDraw.Draw(DISC).ellipse((50, 20, 110, 80), 255)
LOWER = Image.fromarray(np.indices((96, 160))[0] >= 30).convert("L")
EITHER = "could mean its transparent part or its painted one"
UNCLEAR = {
    "red strokes": (with_alpha(Image.new("RGB", MASK.size, "red"), MASK), EITHER),
    "black strokes": (with_alpha(Image.new("L", MASK.size), DISC), EITHER),
    "a hole in white": (with_alpha(Image.new("L", MASK.size, 255), ImageOps.invert(DISC)), EITHER),
    "black and white, with a hole": (with_alpha(DISC.filter(ImageFilter.GaussianBlur(1)), HOLE), EITHER),
    "strokes in many colours": (with_alpha(CLEAN, DISC), EITHER),
    "a pale picture, partly erased": (with_alpha(GREY.point(lambda level: 150 + level // 3), LOWER), EITHER),
    "faint strokes": (with_alpha(DISC, DISC.point(lambda level: level * 2 // 5)), "more than half transparent"),
    "the picture itself": (CLEAN, "is in colour"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_mask_with_two_readings_is_refused(name):
    mask, message = UNCLEAR[name]
    with pytest.raises(RequestError, match=f"{message}.*in white, on black"):
        edit(CLEAN, mask)


def test_a_mask_that_fits_the_result_but_not_the_image_is_refused():
    with pytest.raises(RequestError, match="could lie over either"):
        make_edits(CLEAN, MASK.resize((128, 128)), None, 1, BUCKETS[:1])


def test_each_picture_of_a_list_has_its_own_default_strength():
    assert [made.strength for made in make_edits(CLEAN, [MASK, None], None, 2, BUCKETS)] == [1, 0.75]


def test_the_header_check_finds_exif_behind_a_pngs_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    data, chunk = saved(CLEAN), b"eXIf" + exif.tobytes()[6:]
    late = data[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[-12:]
    assert pictures.check(late) == pictures.read(late).size == (96, 160)


def test_damaged_exif_spoils_nothing():
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "72 dpi"
    mistyped = exif.tobytes().replace(b"\x01\x0e\x00\x02", b"\x01\x1a\x00\x02")  # XResolution, as text
    assert mistyped != exif.tobytes()
    for source in (saved(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=mistyped), saved(CLEAN, exif=b"nonsense")):
        assert np.array_equal(edit(source).pixels, CLEAN) and pictures.check(source) == CLEAN.size
