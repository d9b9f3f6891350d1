"""Edits and variations from the official client, against the library's."""

import tarfile
from pathlib import Path

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.serve.support import EDITS, VARIATIONS_ARE_DEPRECATED, data_url, left_half, photo, picture, saved, with_holes
from tsubu_runtime import Pipeline
from tsubu_runtime.request.edits import Edit
from tsubu_runtime.serve import canvas
from tsubu_runtime.serve import service as service_module

PHOTO, HALF = photo(), left_half()
FILE = saved(PHOTO)
QUICK = {"num_inference_steps": 2, "seed": 1}


def assert_same(result, output):
    for item, expected in zip(result.data, output.images, strict=True):
        assert np.array_equal(picture(item), expected)
        assert picture(item).info["parameters"] == expected.info["parameters"]


def test_each_way_to_send_an_image_gives_the_librarys_picture(api, cpu_pipe, tmp_path):
    (path := tmp_path / 'café "1".png').write_bytes(FILE)
    expected = cpu_pipe("a red fox", image=PHOTO, **QUICK)
    options = {"input_fidelity": "high", "quality": "low", "model": "gpt-image-2", "store": False, "size": None}
    for fields in ({"image": FILE}, {"image": [path]}, {"images": [data_url(FILE)]}, {"image": path} | options):
        assert_same(api.edit(**fields), expected)
    assert api.metric("tsubu_requests_total", endpoint="edits", status="200") >= 3


def test_every_setting_in_a_form_reaches_the_picture(api, cpu_pipe):
    extra = {
        "negative_prompt": "flou, ぼやけ",
        "num_inference_steps": 5,
        "guidance_scale": 2.5,
        "tolerance": 1e-05,
        "strength": 0.5,
        "seed": 2**64 - 2,
        "original_size": [400, 400],
        "crops_coords_top_left": [8, 0],
    }
    result = api.edit(extra | {"extra_headers": {"a": "b", "c": "d"}}, image=FILE, n=2, size="160x96")
    assert_same(result, cpu_pipe("a red fox", image=PHOTO, width=160, height=96, num_images_per_prompt=2, **extra))
    assert {"image_decoding", "vae_encoder"} < set(result.timings)


def test_each_way_to_mark_a_mask_gives_the_librarys_picture(api, cpu_pipe):
    expected = cpu_pipe("a red fox", image=PHOTO, mask_image=HALF, **QUICK)
    sheets = [with_holes(np.full_like(PHOTO, level), HALF) for level in (0, 128, 255)]
    larger = with_holes(photo(256, 256), left_half(256, 256))
    for mask in (*sheets, larger, Image.fromarray(sheets[0]).convert("LA"), HALF.astype(np.uint8) * 255):
        assert_same(api.edit(image=FILE, mask=saved(mask)), expected)
    assert_same(api.edit(images=[data_url(FILE)], mask=data_url(saved(HALF))), expected)
    # Older clients send a mask's file beside an image's URL.
    form = {"prompt": "a red fox", "images[][image_url]": data_url(FILE)["image_url"], **QUICK}
    reply = api.http.post(EDITS, data=form, files={"mask": saved(HALF)}).raise_for_status()
    assert_same(openai.types.ImagesResponse.model_validate(reply.json()), expected)


def test_an_images_own_holes_are_its_mask_and_leave_no_pale_rim(api, cpu_pipe):
    green = np.full_like(PHOTO, (0, 90, 0))
    erased = saved(with_holes(np.where(HALF[..., None], PHOTO, green), HALF))
    expected = np.asarray(cpu_pipe("a red fox", image=green, mask_image=HALF, **QUICK).images[0], int)
    for result in (api.edit(image=erased), api.edit(image=erased, mask=erased)):
        off = np.abs(picture(result.data[0]) - expected)
        assert (off[~HALF].max(), off[HALF].max() <= 1) == (0, True)  # the hole's filling is rounded


def test_a_screenshots_rounded_corners_are_no_mask(api, cpu_pipe):
    rounded = np.dstack([PHOTO, np.full((128, 128), 255, np.uint8)])
    rounded[np.ix_([0, 1, -2, -1], [0, 1, -2, -1], [3])] = 0
    assert_same(api.edit(image=saved(rounded)), cpu_pipe("a red fox", image=rounded, **QUICK))


def test_faint_transparency_is_no_mask(api, cpu_pipe):
    faint = np.dstack([PHOTO, np.full((128, 128), 250, np.uint8)])
    assert_same(api.edit(image=saved(faint)), cpu_pipe("a red fox", image=faint, **QUICK))


@VARIATIONS_ARE_DEPRECATED
def test_a_variation_is_an_edit_with_no_prompt_and_no_mask(api, cpu_pipe):
    pixels = with_holes(PHOTO, HALF)
    result = api.openai.images.create_variation(image=saved(pixels), n=2, response_format="url", extra_body=QUICK)
    expected = cpu_pipe("", image=pixels, num_images_per_prompt=2, **QUICK)
    assert [api.http.get(item.url).content for item in result.data] == [
        saved(image, compress_level=1) for image in expected.images
    ]


def test_auto_follows_the_upright_shape(api, cpu_pipe):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = saved(photo(300, 200), "JPEG", exif=exif)
    result = api.edit(image=turned)
    assert result.size == "96x160"
    assert_same(result, cpu_pipe("a red fox", image=turned, **QUICK))


@pytest.mark.parametrize(
    ("size", "asked"), [((333, 217), "auto"), ((600, 40), "auto"), ((50, 50), "auto"), ((256, 256), "256x256")]
)
def test_with_fit_sizes_the_pixels_outside_the_mask_keep_their_bytes(start, size, asked):
    pixels, holes = photo(*size), left_half(*size)
    result = start(fit_sizes=True).edit(image=saved(pixels), mask=saved(holes), size=asked)
    edited = np.asarray(picture(result.data[0]))
    assert np.array_equal(edited[~holes], pixels[~holes])
    assert (edited != pixels).any(2)[holes].mean() > 0.99
    assert f"Size: {result.resized_from}," in picture(result.data[0]).info["parameters"]


def test_with_fit_sizes_auto_stays_within_the_limit(start):
    assert start(fit_sizes=True).edit(image=saved(Image.new("RGB", (4096, 64)))).size == "2048x32"


@settings(max_examples=40)
@given(st.tuples(st.integers(1, 500), st.integers(1, 500)), st.sampled_from([(128, 128), (160, 96)]), st.data())
def test_the_way_to_a_bucket_and_back_loses_no_marked_pixel_and_moves_nothing(size, bucket, data):
    ramps = [np.broadcast_to(np.linspace(0, 255, side), (size[1 - axis], side)) for axis, side in enumerate(size)]
    pixels = np.dstack([ramps[0], ramps[1].T, ramps[0]]).astype(np.uint8)
    mask = np.zeros(size[::-1], bool)
    mask[data.draw(st.integers(0, size[1] - 1)), data.draw(st.integers(0, size[0] - 1))] = True
    assert canvas.to_bucket(Edit(pixels, mask, 1), bucket).fits(bucket)
    whole = Edit(pixels, None, 0.5)
    back = np.asarray(canvas.from_bucket(Image.fromarray(canvas.to_bucket(whole, bucket).pixels), whole), int)
    cells = min(size) * min(1, bucket[0] / size[0], bucket[1] / size[1])  # across the ramp, where there are fewest
    assert np.abs(back - pixels).mean() < 1 + 64 / cells


def test_bad_input_is_400_and_names_the_field(api, engine, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(FILE)
    for fields, param, says in [
        ({}, "image", "required"),
        ({"image": b""}, "image", "is empty"),
        ({"image": bytes(path)}, "image", "not a picture"),
        ({"image": FILE[:500]}, "image", "can't be decoded"),
        ({"image": [FILE, FILE]}, "image", "exactly one"),
        ({"image": FILE, "images": [data_url(FILE)]}, "images", "either"),
        ({"extra": {"image": str(path)}}, "image", "opens no path"),
        ({"images": [{"image_url": path.as_uri()}]}, "images", "opens no path"),
        ({"images": [{"image_url": f"{api.url}/healthz"}]}, "images", "opens no path, link"),
        ({"images": [{"file_id": "file-1"}]}, "images", "file id"),
        ({"images": [{"image_url": "data:image/png;base64,A"}]}, "images", "not valid base64"),
        ({"image": FILE, "extra": {"mask": str(path)}}, "mask", "opens no path"),
        ({"image": FILE, "mask": b"text"}, "mask", "not a picture"),
        ({"image": FILE, "mask": saved(np.zeros_like(PHOTO))}, "mask", "frees nothing"),
        ({"image": FILE, "markup": FILE}, "markup", "use 'mask'"),
        ({"image": FILE, "previous_request_id": "1"}, "previous_request_id", "leave it out"),
        ({"image": FILE, "size": "1024x1024"}, "size", "--fit-sizes"),
        ({"image": FILE, "n": 11}, "n", "10"),
        ({"image": FILE, "extra": {"strength": 0}}, "strength", "above 0"),
        ({"image": FILE, "extra": {"strength": "nan"}}, "strength", "above 0"),
        ({"image": FILE, "extra": {"seed": "one"}}, "seed", "integer"),
        ({"image": FILE, "extra": {"denoising_strength": 1}}, "denoising_strength", "use 'strength'"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            api.edit(**fields)
        assert (caught.value.param, says in caught.value.body["message"]) == (param, True), caught.value.body
    assert engine.started == []


def test_a_format_1_bundle_says_that_it_cannot_edit_and_streams_without_previews(start, monkeypatch, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/format-1.tar.xz") as contents:
        contents.extractall(tmp_path, filter="data")
    monkeypatch.setattr(service_module, "Pipeline", Pipeline)
    api = start(engines=tmp_path / "bundle", backend="cpu")
    with pytest.raises(openai.BadRequestError, match=r"t edit pictures.*build it again") as caught:
        api.edit(image=FILE)
    assert caught.value.param == "image"
    assert not api.openai.models.list().data[0].can_edit
    assert [event.type for event in api.generate(stream=True, partial_images=1)] == ["image_generation.completed"]


def test_the_docs_have_both_kinds_of_body(api):
    content = api.http.get("/openapi.json").json()["paths"][EDITS]["post"]["requestBody"]["content"]
    assert set(content["multipart/form-data"]["schema"]["required"]) == {"image", "prompt"}
    assert set(content["application/json"]["schema"]["required"]) == {"images", "prompt"}
