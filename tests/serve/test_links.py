"""`url`: where it points, who can follow it, and how long."""

import asyncio
import base64
import re

import httpx
import openai
import pytest

from tests.serve.support import GENERATIONS, picture
from tsubu_runtime import RequestError
from tsubu_runtime.batching import Unavailable
from tsubu_runtime.serve import links, sizes
from tsubu_runtime.serve.app import create_app
from tsubu_runtime.serve.schema import MAX_IMAGES
from tsubu_runtime.serve.service import Service, Settings

BODY = {"prompt": "a fox", "num_inference_steps": 2}


def root_of(url):
    return re.fullmatch(r"(.+)/v1/images/files/[0-9a-f]{32}\.png", url)[1]


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({}, {"url", "b64_json"}),
        ({"model": "dall-e-3"}, {"url", "b64_json"}),
        ({"model": "gpt-image-1"}, {"url", "b64_json"}),
        ({"response_format": "url"}, {"url"}),
        ({"response_format": "b64_json", "model": "dall-e-3"}, {"b64_json"}),
    ],
)
def test_both_formats_come_unless_one_is_named(api, fields, given):
    (item,) = api.http.post(GENERATIONS, json=BODY | fields).json()["data"]
    assert set(item) == given | {"seed", "evaluations", "truncated"}


def test_b64_json_and_streams_leave_nothing_behind(api, monkeypatch):
    monkeypatch.delattr(links.MemoryStore, "keep")
    assert picture(api.generate(response_format="b64_json").data[0]).size == (128, 128)
    assert [picture(event).size for event in api.generate(stream=True, response_format="url")] == [(128, 128)]


def test_a_link_needs_no_key_and_leads_to_its_own_picture(start):
    api = start(key="sesame")
    items = [item for _ in range(2) for item in api.generate(extra={"seed": 1}, n=2).data]
    assert len({item.url for item in items}) == 4
    for item in items * 2:
        assert root_of(item.url) == api.url
        download = api.http.get(item.url)
        assert (download.content, download.headers["Cache-Control"]) == (base64.b64decode(item.b64_json), "no-store")
        assert api.http.head(item.url).headers["Content-Length"] == str(len(download.content))
    for wrong in (f"{links.FILES}/{'0' * 32}.png", items[0].url.replace(".png", ".html")):
        response = api.http.get(wrong)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "image_not_found")
    assert api.http.get(f"{links.FILES}/").status_code == 401


def test_a_link_follows_the_address_that_the_client_used(start):
    api = start(allow_anonymous=True)
    for headers, root in [
        ({"Host": "gpu.example:9000"}, "http://gpu.example:9000"),
        ({"Host": "[::1]:9000"}, "http://[::1]:9000"),
        ({"Host": "gpu.example", "X-Forwarded-Proto": "https"}, "https://gpu.example"),
        ({"X-Forwarded-Host": "other.example", "X-Forwarded-Proto": "javascript"}, api.url),
        ({"Host": 'a.example/"><b>?'}, api.url),
    ]:
        assert root_of(api.http.post(GENERATIONS, json=BODY, headers=headers).json()["data"][0]["url"]) == root


def test_a_link_keeps_the_prefix_that_the_app_is_served_under(tiny_bundle, monkeypatch):
    monkeypatch.setenv("TSUBU_API_KEY", "sesame")

    async def main():
        service = Service(Settings(tiny_bundle, "cpu"))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service), root_path="/art"))
        with await service.start():
            key = {"Authorization": "Bearer sesame"}
            (item,) = (await client.post(f"http://localhost/art{GENERATIONS}", json=BODY, headers=key)).json()["data"]
            await service.drain()
        assert root_of(item["url"]) == "http://localhost/art"
        assert (await client.get(item["url"])).content == base64.b64decode(item["b64_json"])

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_the_public_url_replaces_the_requests_address(start, ending):
    api = start(public_url=f"https://example.com/art{ending}")
    assert root_of(api.generate().data[0].url) == "https://example.com/art"


@pytest.mark.parametrize(
    "url", ["", "example.com", "/art", "ftp://example.com", "http://a:b@example.com", "http://a/?", "http://a/#b"]
)
def test_a_public_url_that_links_cannot_start_with_is_refused(tiny_bundle, url):
    with pytest.raises(RequestError, match="such as https://"):
        Service(Settings(tiny_bundle, public_url=url))


def test_with_the_store_out_of_reach_only_requests_for_url_fail(api, monkeypatch):
    async def keep(*_):
        raise Unavailable("the store is restarting")

    monkeypatch.setattr(links.MemoryStore, "keep", keep)
    (item,) = api.generate().data
    assert (item.url, picture(item).size) == (None, (128, 128))
    with pytest.raises(openai.InternalServerError, match="restarting") as caught:
        api.generate(response_format="url")
    assert caught.value.status_code == 503


def held(store, names):
    async def fetch_all():
        return [await store.fetch(name) is not None for name in names]

    return asyncio.run(fetch_all())


def test_a_file_expires_five_minutes_after_it_was_made():
    now = 0
    store = links.MemoryStore(lambda: now)
    names = asyncio.run(store.keep([b"early"], "png"))
    now = 299
    names += asyncio.run(store.keep([b"late"], "png"))
    assert held(store, names) == [True, True]
    now = 300
    assert held(store, names) == [False, True]
    now = 599
    assert held(store, names) == [False, False]


@pytest.mark.parametrize(("length", "room"), [(1, 1024), (2**20, 256)])
def test_past_a_limit_the_oldest_files_go(length, room):
    store, content = links.MemoryStore(), bytes(length)
    names = [name for _ in range(3) for name in asyncio.run(store.keep([content] * (room // 2), "png"))]
    assert held(store, names) == [False] * (room // 2) + [True] * room


def test_the_largest_reply_fits_in_the_store():
    store, uncompressed = links.MemoryStore(), bytes(4 * sizes.MAX_SIDE**2)
    assert all(held(store, asyncio.run(store.keep([uncompressed] * MAX_IMAGES, "png"))))
