"""tsubu-generate's reader, under the sanitizers, against Python's."""

import re
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.native.support import PREFIX
from tests.test_picture_files import CLEAN, GREY, MASK, MASKS, PICTURES, header_of, profile, saved, with_alpha
from tsubu_runtime.request import pictures


def tagged(kind, orientation, endian="<"):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = endian, orientation
    return saved(CLEAN, kind, exif=exif)


def deep_interlaced_png(colour_type, channels):
    """Pillow writes neither deep colours nor Adam7."""
    levels = np.random.default_rng(0).integers(2**16, size=(19, 21, channels)).astype(">u2")
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = b"".join(b"\0" + row.tobytes() for y, x, down, across in passes for row in levels[y::down, x::across])
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 21, 19, 16, colour_type, 0, 0, 1),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return saved(CLEAN)[:8] + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


KINDS = ("PNG", "JPEG", "WEBP")
PYTHONS = {name: entry[0] for name, entry in PICTURES.items()} | MASKS
FILES = {
    **{name: f for name, f in PYTHONS.items() if isinstance(f, bytes) and f.startswith((b"\x89", b"\xff", b"RIFF"))},
    **{f"orientation {number}": tagged("JPEG", number, "<>"[number % 2]) for number in range(10)},
    **{f"turned {kind}": tagged(kind, 6) for kind in KINDS},
    **{f"{kind} with a profile": saved(CLEAN, kind, icc_profile=profile(True)) for kind in KINDS},
    **{f"deep PNG of type {kind}": deep_interlaced_png(kind, n) for kind, n in {0: 1, 2: 3, 4: 2, 6: 4}.items()},
    **{f"animated {kind}": saved(CLEAN, kind, save_all=True, append_images=[GREY]) for kind in ("PNG", "WEBP", "MPO")},
    "alpha and a profile": saved(with_alpha(CLEAN, GREY), icc_profile=profile(True)),
    "a transparent colour": saved(MASK, transparency=0),
    "four colours": saved(CLEAN.quantize(4), bits=2),
    "progressive": saved(CLEAN, "JPEG", progressive=True),
    "grey JPEG": saved(GREY, "JPEG"),
    "black ink": saved(Image.merge("CMYK", [*CLEAN.split(), GREY]), "JPEG", icc_profile=profile(True)),
    "bytes between markers": saved(CLEAN, "JPEG").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "WebP with alpha": saved(with_alpha(CLEAN, GREY), "WEBP"),
}


class RefusedError(Exception):
    pass


def read(path, data=None):
    run = subprocess.run([PREFIX / "build/sanitized/read-picture", path], input=data, capture_output=True)
    if run.returncode == 2:
        raise RefusedError(run.stderr.decode())
    assert (run.returncode, run.stderr) == (0, b"")
    width, height = np.frombuffer(run.stdout, np.int32, 2)
    return np.frombuffer(run.stdout, np.uint8, offset=8).reshape(height, width, 4)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_pythons_pixels(name):
    assert np.array_equal(read("/dev/stdin", FILES[name]), pictures.read(FILES[name]).convert("RGBA"))


BAD_FILES = {
    "large": (header_of(8001, 8000), "is past the limit of 64 megapixels"),
    "huge": (header_of(2**31 - 1, 2**31 - 1), "is past the limit of 64 megapixels"),
    "empty": (b"", "is not a picture that tsubu-generate reads; save it as PNG, JPEG or WebP"),
    "TIFF": (saved(CLEAN, "TIFF"), "is not a picture that tsubu-generate reads"),
    **{f"half a {kind}": ((whole := saved(CLEAN, kind))[: len(whole) // 2], "can't be decoded") for kind in KINDS},
    "a JPEG that ends early": (saved(CLEAN, "JPEG")[:1000] + b"\xff\xd9", "can't be decoded"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named(name):
    data, words = BAD_FILES[name]
    with pytest.raises(RefusedError, match=f"^/dev/stdin {words}"):
        read("/dev/stdin", data)


def test_a_folder_and_a_file_past_the_limit(tmp_path):
    with pytest.raises(RefusedError, match="Is a directory"):
        read(tmp_path)
    with (path := tmp_path / "caf\u00e9.png").open("wb") as stream:
        stream.write(saved(CLEAN))
        stream.truncate(pictures.MAX_BYTES + 1)
    with pytest.raises(RefusedError, match=re.escape(f"{path} is past the limit of 32 MiB")):
        read(path)


@pytest.mark.parametrize("kind", KINDS)
def test_no_damage_crashes(kind):
    draw, refused = np.random.default_rng(0), 0
    for _ in range(20):
        data = np.frombuffer(tagged(kind, 6), np.uint8).copy()
        data[draw.integers(len(data), size=3)] = data[draw.integers(60)] = draw.integers(256)
        try:
            read("/dev/stdin", data.tobytes())
        except RefusedError:
            refused += 1
    assert refused
