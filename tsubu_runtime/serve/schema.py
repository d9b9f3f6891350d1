"""The bodies of OpenAI's images API, with the fields that diffusion servers add."""

import base64
import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from tsubu_runtime.bundle.manifest import Cost
from tsubu_runtime.request.pictures import MAX_BYTES

MAX_IMAGES = 10
MAX_PREVIEWS = 16  # OpenAI's limit is 3
MAX_DATA_URL = MAX_BYTES * 3 // 2  # base64 adds a third, and may have line breaks and escapes
Format = Literal["png", "jpeg", "webp"]
_NoEffect = Annotated[str | None, Field(description="Accepted for OpenAI's clients. It has no effect.")]
_ClientOption = Annotated[dict[str, Any] | None, Field(description="LiteLLM puts it in the body. It has no effect.")]


class ImageRequest(BaseModel):
    """Null means the default. An unknown field is refused: a misspelt one would give another picture than was meant."""

    model_config = ConfigDict(strict=True, extra="forbid")

    prompt: str
    model: str | None = Field(None, description="Any name but that of another tsubuDiT model gets the loaded one.")
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str = Field(
        "auto", description="WIDTHxHEIGHT. Without `--fit-sizes`, one of the sizes in /v1/models. `auto` is the first."
    )
    response_format: Literal["b64_json", "url"] | None = Field(None, description="Default: both.")
    output_format: Format = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of a JPEG or WebP.")
    stream: bool = Field(False, description="Gives server-sent events: any previews, then each finished picture.")
    partial_images: int = Field(0, ge=0, le=MAX_PREVIEWS, description="With `stream`, the previews of each picture.")

    seed: int | None = Field(None, ge=-1, description="Picture i uses seed + i. -1, like the default, draws one.")
    negative_prompt: str | None = None
    num_inference_steps: int | None = Field(None, description="Default: 28.")
    guidance_scale: float | None = Field(None, description="Default: 4.")
    sampler: str | None = Field(None, description="heun (the default), euler or multistep.")
    tolerance: float | None = Field(
        None, description="Lets heun skip evaluations: 0 none, 1 all. Default: the bundle's."
    )
    original_size: list[int] | None = Field(None, description="[height, width] before any crop.")
    crops_coords_top_left: list[int] | None = Field(None, description="[top, left].")

    background: Literal["auto", "opaque"] = Field("auto", description="The model can't draw transparency.")
    complexity: _NoEffect = None
    moderation: _NoEffect = None
    quality: _NoEffect = None
    safety_identifier: _NoEffect = None
    style: _NoEffect = None
    user: _NoEffect = None
    extra_headers: _ClientOption = None
    extra_query: _ClientOption = None

    @field_validator("seed")
    @classmethod
    def _minus_one_draws(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @model_validator(mode="before")
    @classmethod
    def _as_json_means_it(cls, body: Any) -> Any:
        """Null is absent, and 28.0 is 28 as long as a float holds it exactly."""
        if not isinstance(body, dict):
            return body
        whole = {name: int(v) for name, v in body.items() if isinstance(v, float) and v.is_integer() and abs(v) < 2**53}
        return {name: value for name, value in body.items() if value is not None} | whole


def _file_content(value: Any) -> bytes:
    """Of a file or a data URL, alone or in a list of one. No text gets past it, to be taken for a path."""
    match value:
        case [bytes() | str() | dict() as only]:
            return _file_content(only)
        case list():
            raise PydanticCustomError("picture", "the model edits one picture; send exactly one")
        case b"":
            raise PydanticCustomError("picture", "the file is empty; if it was read before, open it again")
        case bytes():
            return value
        case {"image_url": str(url)} | str(url) if start := re.match(r"data:[^,]{0,200};base64,", url):
            try:
                return base64.b64decode(url[start.end() :])
            except ValueError:
                raise PydanticCustomError("picture", "the data URL is not valid base64; encode it again") from None
    raise PydanticCustomError(
        "picture",
        "the server opens no path, link or file id; upload the file (in curl, with an @ before its name), "
        "or send a base64 data URL",
    )


_File = Annotated[bytes, BeforeValidator(_file_content)]


class VariationRequest(ImageRequest):
    image: _File = Field(
        validation_alias=AliasChoices("image", "images"), description="Up to 32 MiB and 64 megapixels.", repr=False
    )
    prompt: str = ""
    size: str = Field("auto", description="WIDTHxHEIGHT, as for generations. `auto` follows the image's shape.")
    strength: float | None = Field(
        None, description="How much changes: above 0, and at most 1. Default: 1 with a mask, and 0.75 without."
    )


class EditRequest(VariationRequest):
    prompt: str = Field(description="Describes the whole result.")
    mask: _File | None = Field(
        None,
        description="Repaints where it is transparent or, if it is opaque, white. Default: the image's transparency.",
        repr=False,
    )
    input_fidelity: _NoEffect = None
    store: bool | None = Field(None, description="Accepted for OpenAI's clients. Nothing is stored.")


class ImageData(BaseModel):
    b64_json: str | None = None
    url: str | None = Field(default=None, description="Needs no API key, and works for a few minutes.")
    seed: int = Field(description="Makes this picture again.")
    evaluations: int = Field(description="How often the guided network ran.")
    truncated: bool = Field(description="Whether the prompt or the negative prompt was too long to be read in full.")
    hint: str | None = Field(default=None, description="Advice, where the prompt has nothing that the model knows.")


class ImageResponse(BaseModel):
    created: int
    model: str
    size: str
    resized_from: str | None = Field(None, description="The size that was drawn, if `--fit-sizes` then changed it.")
    output_format: Format
    background: Literal["opaque"] = "opaque"
    data: list[ImageData]
    timings: dict[str, float] = Field(
        description="Seconds in the queue, in each stage and in reading and writing images."
    )


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tsubu"
    about: str | None = Field(description="A line on what the model knows, if its release has one.")
    examples: list[str] = Field(description="Prompts to start from.")
    sizes: list[str] = Field(description="The first is the default.")
    fit_sizes: bool = Field(description="Whether the server also takes other sizes, and resizes to them.")
    can_edit: bool
    hash: str = Field(description="Of the weights, as in a PNG's `Model hash`.")
    snapshot: int = Field(description="The weights' training step.")
    tolerance: float = Field(description="What a request without one gets.")
    backend: str | None = Field(default=None, description="Null while the model loads, like `precision`.")
    precision: str | None = None
    cost: Cost | None = Field(default=None, description="In eight bits, how near its pictures are to FP32's, in dB.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(BaseModel):
    error: Error
