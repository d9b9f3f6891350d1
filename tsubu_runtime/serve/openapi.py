"""What FastAPI can't work out for the docs: the model's examples, and the bodies of routes that read their own."""

import re
from collections.abc import Sequence
from typing import Any

from tsubu_runtime.serve.middleware import FORM, JSON
from tsubu_runtime.serve.schema import VariationRequest

type _Schema = dict[str, Any]
_FILE = {"type": "string", "format": "binary"}
_DATA_URL = {"type": "object", "properties": {"image_url": {"type": "string", "description": "A base64 data URL."}}}


def as_markdown(text: str) -> str:
    """A description that reads as the text does."""
    return re.sub(r"[\\`*_\[\]<>&#|~]", r"\\\g<0>", text)


def generation(prompts: Sequence[str]) -> _Schema:
    examples = {str(n): {"summary": text, "value": {"prompt": text, "seed": 1}} for n, text in enumerate(prompts, 1)}
    return {"requestBody": {"content": {JSON: {"examples": examples}}}}


def upload(kind: type[VariationRequest], example_prompt: str) -> _Schema:
    schema = kind.model_json_schema()
    others, required = schema["properties"], schema["required"]
    others["prompt"]["example"] = example_prompt
    pictures = {name: {"description": others.pop(name)["description"]} for name in ("image", "mask") if name in others}

    texts = {name: text for name, field in others.items() if (text := _in_a_form(field))["type"] != "object"}
    files = {name: about | _FILE for name, about in pictures.items()}
    form = {"type": "object", "properties": files | texts, "required": required}

    urls = {name: about | _DATA_URL for name, about in pictures.items()}
    images = {"type": "array", "items": urls.pop("image"), "minItems": 1, "maxItems": 1}
    in_json = {
        "type": "object",
        "properties": {"images": images} | urls | others,
        "required": ["images" if name == "image" else name for name in required],
    }
    return {"requestBody": {"required": True, "content": {FORM: {"schema": form}, JSON: {"schema": in_json}}}}


def _in_a_form(field: _Schema) -> _Schema:
    """A form has no null. Swagger UI would fill an optional field with 0 or "string", unless its example is empty."""
    if "anyOf" not in field:
        return field
    given, _null = field["anyOf"]
    return given | {"description": field.get("description", ""), "example": [] if given["type"] == "array" else ""}
