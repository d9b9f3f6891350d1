"""Who may upload, what a form may look like, and the limits."""

import gc
import http.client
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.serve.support import EDITS, VARIATIONS, VARIATIONS_ARE_DEPRECATED, Api, data_url, photo, saved, until
from tsubu_runtime.request import pictures
from tsubu_runtime.serve import uploads
from tsubu_runtime.serve.middleware import MAX_BODY, MAX_UPLOAD

pytestmark = VARIATIONS_ARE_DEPRECATED

FILE = saved(photo(16, 16))
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}
END = b"--cut--\r\n"


def part(name, content, filename=None):
    named = "" if filename is None else f'; filename="{filename}"'
    return f'--cut\r\nContent-Disposition: form-data; name="{name}"{named}\r\n\r\n'.encode() + content + b"\r\n"


SETTINGS = part("num_inference_steps", b"2") + part("seed", b"1")
PROMPT, IMAGE = part("prompt", "café".encode()), part("image", FILE, "a.png")
WHOLE = SETTINGS + PROMPT + IMAGE + END


def unfinished(api, sent, length=MAX_UPLOAD):
    connection = http.client.HTTPConnection("127.0.0.1", api.port, timeout=60)
    connection.request("POST", EDITS, sent, FORM | {"Content-Length": str(length)})
    return connection


def refusal(connection):
    response = connection.getresponse()
    error = json.load(response)["error"]
    connection.close()
    return response.status, error["code"], error["param"]


def test_the_key_is_checked_before_the_body_is_read(start):
    api = start(key="sesame")
    assert refusal(unfinished(api, b""))[0] == 401
    with pytest.raises(openai.AuthenticationError):
        Api(api.port, "other").openai.images.create_variation(image=FILE)
    assert api.edit(image=FILE).data


@pytest.mark.parametrize("allow_anonymous", [False, True])
def test_a_foreign_page_cannot_post_a_form(start, engine, allow_anonymous):
    api = start(allow_anonymous=allow_anonymous)

    def status(headers, route=EDITS):
        return api.http.post(route, content=WHOLE, headers=FORM | headers).status_code

    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
        {"Origin": "http://site.example"},
        {"Origin": "null"},
        {"Origin": "http://site.example", "Authorization": "Basic YTpi"},  # which a browser adds by itself
    ):
        assert (status(headers), status(headers, VARIATIONS)) == (403, 403)
    for kind in ("", "text/plain", "application/x-www-form-urlencoded"):
        assert status({"Content-Type": kind}) == 400
    assert engine.started == []
    for headers in ({}, {"Origin": api.url}, {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}):
        assert status(headers) == 200


def test_forms_as_other_programs_write_them_give_the_same_picture(api):
    forms = [
        WHOLE,
        WHOLE.replace(b"Content-Disposition", b"content-disposition"),
        SETTINGS + PROMPT + part("image", FILE) + END,
        SETTINGS + PROMPT + part("image[0]", FILE, "../../a.png") + END,
        SETTINGS + PROMPT + part("image", data_url(FILE)["image_url"].encode()) + END,
        SETTINGS + part("prompt", "café\r\n".encode("utf-8-sig"), "prompt.txt") + IMAGE + END,
        part("mask", b"", "") + part("size", b"") + part("stream", b"False") + part("n", b"1.0") + WHOLE,
    ]
    answers = [api.http.post(EDITS, content=form, headers=FORM).json() for form in forms]
    assert len({answer["data"][0]["b64_json"] for answer in answers}) == 1


def test_a_malformed_body_is_400(api, engine):
    for content, headers, says in [
        (WHOLE, {"Content-Type": "multipart/form-data"}, "no boundary"),
        (WHOLE, {"Content-Type": f"multipart/form-data; boundary={'x' * 999}"}, "too long"),
        (b"", FORM, "ends before"),
        (SETTINGS + PROMPT + IMAGE + part("mask", FILE, "b.png")[:-9], FORM, "ends before"),
        (b"--cut\r\nno header\r\n", FORM, "can't be parsed"),
        (part("", b"a") + END, FORM, "no name"),
        (PROMPT * 101 + END, FORM, "more than 100 parts"),
        (PROMPT + WHOLE, FORM, "prompt: Input should be a valid string"),
        (part("prompt", "café".encode("cp1252")) + IMAGE + END, FORM, "prompt is not UTF-8"),
        (part("prompt", "café".encode("utf-16"), "prompt.txt") + IMAGE + END, FORM, "prompt is not UTF-8"),
        (PROMPT + part("image", b"photo.png") + END, FORM, "with an @"),
        (b"{", {"Content-Type": "application/json"}, "not valid JSON"),
        (b"[" * 100_000, {"Content-Type": "application/json"}, "not valid JSON"),
        (b"[]", {"Content-Type": "application/json"}, "JSON object"),
    ]:
        response = api.http.post(EDITS, content=content, headers=headers)
        assert (response.status_code, says in response.json()["error"]["message"]) == (400, True), response.text
    assert (engine.started, api.metric("tsubu_upload_bytes")) == ([], 0)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(len(SETTINGS), len(SETTINGS + PROMPT) + 120), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_form_gets_a_picture_or_400(api, at, lost, added):
    content = WHOLE[:at] + added + WHOLE[at + lost :]
    assert api.http.post(EDITS, content=content, headers=FORM).status_code in (200, 400)


def test_a_file_past_the_limit_is_refused_as_it_arrives(api):
    assert api.edit(image=FILE.ljust(pictures.MAX_BYTES, b"\0")).data
    too_large = FILE.ljust(pictures.MAX_BYTES + 1, b"\0")
    assert refusal(unfinished(api, part("mask", too_large, "a.png") + END)) == (413, "file_too_large", "mask")
    assert refusal(unfinished(api, b"", MAX_UPLOAD + 1)) == (413, "body_too_large", None)
    with pytest.raises(openai.APIStatusError, match="32 MiB") as caught:
        api.edit(images=[data_url(too_large)])
    assert (caught.value.status_code, caught.value.param) == (413, "image")


def test_only_base64_may_make_json_long(api):
    assert api.http.post(EDITS, json={"images": [[]] * MAX_BODY}).status_code == 413


def test_too_many_pixels_are_refused_before_either_file_is_decoded(api, monkeypatch):
    monkeypatch.setattr(pictures, "read", lambda *_: pytest.fail("a file was decoded"))
    huge = b"P5 8001 8000 255\n"
    for param in ("image", "mask"):
        with pytest.raises(openai.BadRequestError, match="64 megapixels") as caught:
            api.edit(**{"image": FILE, "mask": FILE} | {param: huge})
        assert caught.value.param == param


def test_uploads_share_a_budget_and_a_client_that_leaves_gives_its_share_back(api, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD", 2 * MAX_BODY)
    sent = part("image", bytes(MAX_BODY), "a.png")
    slow = unfinished(api, sent)
    until(lambda: api.metric("tsubu_upload_bytes") == len(sent))
    with pytest.raises(openai.RateLimitError) as caught:
        api.edit(image=FILE)
    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("too_many_uploads", "1")
    slow.close()
    until(lambda: api.metric("tsubu_requests_total", endpoint="edits", status="499"))
    assert api.edit(image=FILE).data
    assert api.metric("tsubu_upload_bytes") == 0


def test_few_decode_at_once_beside_the_server_and_never_for_a_client_that_left(api, monkeypatch):
    go, decoding, check = threading.Event(), [], pictures.check
    monkeypatch.setattr(pictures, "check", lambda *given: (decoding.append(1), go.wait(60), check(*given)))
    share = len(WHOLE) + MAX_BODY
    with ThreadPoolExecutor() as pool:
        staying = [pool.submit(api.http.post, EDITS, content=WHOLE, headers=FORM) for _ in range(uploads.DECODERS + 1)]
        until(lambda: api.metric("tsubu_upload_bytes") == len(staying) * share and len(decoding) == uploads.DECODERS)
        leaving = unfinished(api, WHOLE, len(WHOLE))
        until(lambda: api.metric("tsubu_upload_bytes") == (len(staying) + 1) * share)
        leaving.close()
        until(lambda: api.metric("tsubu_requests_total", status="499"))
        assert (len(api.generate().data), len(decoding)) == (1, uploads.DECODERS)
        go.set()
        assert {call.result().status_code for call in staying} == {200}
    assert len(decoding) == len(staying)


def test_a_refused_upload_frees_its_pixels_without_the_garbage_collector(api, monkeypatch):
    decoded, read = [], pictures.read

    def noting(*given):
        decoded.append(weakref.ref(image := read(*given)))
        return image

    monkeypatch.setattr(pictures, "read", noting)
    gc.disable()
    try:
        with pytest.raises(openai.BadRequestError, match="frees nothing"):
            api.edit(image=FILE, mask=saved(Image.fromarray(np.zeros((4, 4), np.uint8))))
        until(lambda: decoded and not any(image() for image in decoded), 10)
    finally:
        gc.enable()
