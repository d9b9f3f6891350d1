"""What FastAPI can't work out for the docs: the bodies of routes that read their own."""

from typing import Any

from tsubu_runtime.serve.middleware import FORM, JSON
from tsubu_runtime.serve.schema import VariationRequest

_Schema = dict[str, Any]
_FILE = {"type": "string", "format": "binary"}
_DATA_URL = {"type": "object", "properties": {"image_url": {"type": "string", "description": "A base64 data URL."}}}


def upload(kind: type[VariationRequest]) -> _Schema:
    schema = kind.model_json_schema()
    others, required = schema["properties"], schema["required"]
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
