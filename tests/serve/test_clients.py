"""Bodies as recorded from langchain-community 0.4.2 and LiteLLM 1.115.1, which are too heavy to install here."""

import base64
import io

import pytest
from PIL import Image

from tests.serve.support import GENERATIONS

LANGCHAIN = {
    '{"model":"dall-e-2","prompt":"a red fox","n":1,"size":"1024x1024"}': [(1024, 1024)],
    '{"model":"dall-e-3","prompt":"a red fox","n":1,"quality":"hd","size":"1792x1024"}': [(1792, 1024)],
    '{"model":"small","prompt":"a red fox","n":2,"size":"128x128"}': [(128, 128)] * 2,
}
LITELLM = [
    '{"model":"small","prompt":"a red fox"}',
    '{"model":"gpt-image-1","prompt":"a red fox","extra_headers":{"X-Team":"art"}}',
    '{"model":"small","prompt":"a red fox","seed":7,"extra_headers":{"X-Team":"art"}}',
    '{"model":"small","prompt":"a red fox","extra_query":{"a":"b"}}',
]
HEADERS = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}


def size_of(content):
    return Image.open(io.BytesIO(content)).size


@pytest.mark.parametrize("body", LANGCHAIN)
def test_langchain_reads_url_and_its_user_downloads_it_with_no_key(start, body):
    api = start(key="sesame", fit_sizes=True)
    data = api.http.post(GENERATIONS, content=body, headers=HEADERS).json()["data"]
    assert [size_of(api.http.get(item["url"]).content) for item in data] == LANGCHAIN[body]


@pytest.mark.parametrize("body", LITELLM)
def test_litellm_puts_its_own_options_in_the_body(start, body):
    (item,) = start(key="sesame").http.post(GENERATIONS, content=body, headers=HEADERS).json()["data"]
    assert size_of(base64.b64decode(item["b64_json"])) == (128, 128)


def test_headers_in_the_body_are_not_headers(start):
    body = {"prompt": "a red fox", "extra_headers": HEADERS}
    assert start(key="sesame").http.post(GENERATIONS, json=body).status_code == 401
