"""The official client against the server."""

import base64
import io
import json

import numpy as np
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types import ImagesResponse
from openai.types.image_generate_params import ImageGenerateParamsNonStreaming
from PIL import Image

from scripts.load_test import difference
from tests.serve.support import GENERATIONS, picture
from tsubu_runtime.bundle.manifest import Cost
from tsubu_runtime.serve.schema import ImageRequest

JSON = {"Content-Type": "application/json"}


def test_the_defaults_are_the_pipelines_and_the_seed_is_reported(api, cpu_pipe):
    result = api.openai.images.generate(prompt="a red fox")
    (item,) = ImagesResponse.model_validate(result.model_dump()).data
    expected = cpu_pipe("a red fox", seed=item.seed).images[0]
    assert np.array_equal(picture(item), expected)
    assert picture(item).info["parameters"] == expected.info["parameters"]
    assert (result.size, result.output_format, item.truncated) == ("128x128", "png", False)
    assert api.generate().data[0].seed != item.seed


def test_every_setting_reaches_the_picture(api, cpu_pipe):
    extra = {
        "negative_prompt": "flou, ぼやけ",
        "num_inference_steps": 3.0,
        "guidance_scale": 2.5,
        "sampler": "euler",
        "original_size": [400, 400],
        "crops_coords_top_left": [8, 0],
    }
    result = api.generate("狐 🦊", extra | {"seed": 2**64 - 2}, n=2, size="160x96")
    assert [item.seed for item in result.data] == [2**64 - 2, 2**64 - 1]
    for item in result.data:
        expected = cpu_pipe("狐 🦊", width=160, height=96, seed=item.seed, **extra | {"num_inference_steps": 3}).images[
            0
        ]
        assert difference(picture(item), expected) < 0.01
        assert picture(item).info["parameters"] == expected.info["parameters"]


def test_openais_own_options_and_nulls_change_nothing(api):
    plain = api.generate(extra={"seed": 0}).data[0]
    nulls = dict.fromkeys([*ImageGenerateParamsNonStreaming.__annotations__, *ImageRequest.model_fields])
    options = {"quality": "hd", "style": "vivid", "moderation": "low", "background": "auto", "user": "u"}
    for result in (
        api.generate(extra=nulls | {"prompt": "a red fox", "seed": 0, "num_inference_steps": 2}),
        api.generate(extra={"seed": 0}, model="dall-e-3", size="auto", response_format="b64_json", **options),
    ):
        assert (result.data[0].seed, result.data[0].b64_json, result.model) == (0, plain.b64_json, "small")


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_formats(api, kind):
    item = api.generate(extra={"seed": 1}, output_format=kind).data[0]
    assert (picture(item).format, picture(item).size) == (kind.upper(), (128, 128))
    download = api.http.get(api.generate(extra={"seed": 1}, output_format=kind, response_format="url").data[0].url)
    assert (download.headers["Content-Type"], download.content) == (f"image/{kind}", base64.b64decode(item.b64_json))
    small = api.generate(extra={"seed": 1}, output_format=kind, output_compression=10).data[0]
    assert (len(small.b64_json) < len(item.b64_json)) == (kind != "png")


def test_streaming_gives_an_event_for_each_picture(api):
    events = list(api.generate(extra={"seed": 5}, n=2, stream=True))
    assert [(event.type, event.seed) for event in events] == [("image_generation.completed", seed) for seed in (5, 6)]
    assert [e.b64_json for e in events] == [item.b64_json for item in api.generate(extra={"seed": 5}, n=2).data]


def test_truncation_is_reported(api):
    assert api.generate("fox " * 200).data[0].truncated


def test_models(api, cpu_pipe):
    (model,) = api.openai.models.list()
    assert (model.id, model.sizes) == ("small", ["128x128", "160x96", "96x160"])
    assert api.openai.models.retrieve("small") == model
    assert (len(model.hash), model.snapshot, model.backend, model.precision) == (10, 1000, "cpu", "fp32")
    assert model.tolerance == cpu_pipe.manifest.tolerance
    labels = f'backend="cpu",hash="{model.hash}",model="small",precision="fp32",snapshot="1000"'
    assert f"tsubu_model_info{{{labels}}} 1.0" in api.http.get("/metrics").text
    for call in (lambda: api.openai.models.retrieve("other"), lambda: api.generate(model="base")):
        with pytest.raises(openai.NotFoundError, match="this server has"):
            call()


def test_bad_input_is_400_and_names_the_field(api, engine):
    for name, value, says in [
        ("prompt", None, "required"),
        ("prompt", ["a", "b"], "string"),
        ("prompt", "x" * 20_001, "limit of 20000"),
        ("negative_prompt", "x" * 20_001, "limit of 20000"),
        ("n", 0, "1"),
        ("n", 11, "10"),
        ("n", True, "integer"),
        ("size", "1024x1024", "128x128, 160x96, 96x160"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("seed", -2, "-1"),
        ("seed", 2**64, "from 0"),
        ("seed", 1e18, "integer"),
        ("num_inference_steps", 10**6, "250"),
        ("guidance_scale", 1e9, "100"),
        ("sampler", "ddim", "heun"),
        ("original_size", [1], "pair"),
        ("crops_coords_top_left", [9, 9], "leaves the original"),
        ("output_format", "svg", "webp"),
        ("background", "transparent", "opaque"),
        ("steps", 4, "no parameter 'steps'"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            api.generate(extra={name: value})
        assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
        assert says in caught.value.body["message"]
        assert caught.value.request_id
    assert engine.started == []


def test_more_pictures_than_the_queue_holds_names_n(start):
    with pytest.raises(openai.BadRequestError, match="1 to 2 pictures") as caught:
        start(max_queue=2).generate(n=3)
    assert caught.value.param == "n"


@pytest.mark.parametrize("seed", [-1, -1.0])
def test_seed_minus_one_draws_a_seed(api, seed):
    first, second = (api.generate(extra={"seed": seed}).data[0] for _ in range(2))
    assert first.seed != second.seed
    assert api.generate(extra={"seed": first.seed}).data[0].b64_json == first.b64_json


def test_an_unknown_field_gets_the_right_name(api):
    for names, remedy in {
        "steps num_steps numInferenceSteps num_inferance_steps": "use 'num_inference_steps'",
        "width height Width aspect_ratio": "use 'size', as WIDTHxHEIGHT",
        "cfg_scale cfg CFG-Scale guidance guidence_scale": "use 'guidance_scale'",
        "batch_size num_images_per_prompt N": "use 'n'",
        "negative negativePrompt": "use 'negative_prompt'",
        "sampler_name scheduler": "use 'sampler'",
        "promt inputs": "use 'prompt'",
        "extra_body": "put its fields beside 'prompt'",
        "image mask init_image": "post to /v1/images/edits",
        "strength clip_skip subseed denoising_strength 幅": "leave it out",
    }.items():
        for name in names.split():
            error = api.http.post(GENERATIONS, json={name: 1}).json()["error"]
            assert (error["param"], error["code"]) == (name, "unknown_parameter")
            assert f"{name!r} ({remedy})" in error["message"]


def test_one_short_message_names_several_unknown_fields(api):
    body = {"prompt": "a", "steps": 20, "cfg_scale": 7} | {f"{'x' * 500}{index}": 1 for index in range(1000)}
    message = api.http.post(GENERATIONS, json=body).json()["error"]["message"]
    assert "'num_inference_steps'" in message
    assert "'guidance_scale'" in message
    assert len(message) < 1200


def test_a_malformed_body_is_400(api):
    for content in [
        b"",
        b"{",
        b"[]",
        b"null",
        b'"a fox"',
        b"[" * 100_000,
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "\\ud800": 1}',
        b'{"prompt": "a", "guidance_scale": NaN}',
        b'{"prompt": "a", "guidance_scale": 1e999}',
        b'{"prompt": "a", "guidance_scale": ' + b"9" * 400 + b"}",
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
    ]:
        response = api.http.post(GENERATIONS, content=content, headers=JSON)
        assert response.status_code == 400, content[:50]
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_body_saved_on_windows_gives_the_same_picture(api):
    text = json.dumps({"prompt": "café", "seed": 1, "num_inference_steps": 2}, ensure_ascii=False, indent=1)
    contents = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]
    (only,) = {api.http.post(GENERATIONS, content=c, headers=JSON).json()["data"][0]["b64_json"] for c in contents}
    assert Image.open(io.BytesIO(base64.b64decode(only))).info["parameters"].startswith("café\n")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(list(ImageRequest.model_fields)), SCALARS | st.lists(SCALARS), max_size=2))
def test_any_value_gets_a_picture_or_400(api, fields):
    content = json.dumps({"prompt": "a", "num_inference_steps": 2} | fields)
    assert api.http.post(GENERATIONS, content=content, headers=JSON).status_code in (200, 400)


def test_other_routes_fail_in_the_same_shape(api):
    with pytest.raises(openai.NotFoundError) as caught:
        api.openai.embeddings.create(model="small", input="a fox")
    assert caught.value.type == "invalid_request_error"
    response = api.http.get(GENERATIONS)
    assert (response.status_code, response.headers["Allow"], "error" in response.json()) == (405, "POST", True)


def test_the_model_states_the_cost_of_eight_bits(start, engine, monkeypatch):
    assert start().http.get("/v1/models").json()["data"][0]["cost"] is None
    cost = {"psnr": 41.5, "worst_psnr": 38.0, "least_psnr": 30.0, "simulated": False}
    monkeypatch.setattr(engine, "cost", Cost(**cost))
    assert start().http.get("/v1/models").json()["data"][0]["cost"] == cost
