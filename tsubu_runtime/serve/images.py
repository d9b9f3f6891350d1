"""From a request's body to jobs, and from pictures to a response."""

import asyncio
import base64
import io
import json
import time
from typing import Any

from fastapi import Response
from PIL import Image

from tsubu_runtime import png
from tsubu_runtime.errors import RequestError
from tsubu_runtime.jobs import Job, Planner, format_sizes, parse_size
from tsubu_runtime.pipeline import Output
from tsubu_runtime.serve.errors import Refusal
from tsubu_runtime.serve.schema import ImageRequest, ImageResponse, Picture
from tsubu_runtime.serve.service import Service

_FAMILY = ("small", "base", "demo")
# Each comes after those that its range depends on.
_PLANNED = (
    "prompt",
    "negative_prompt",
    "n",
    "size",
    "seed",
    "num_inference_steps",
    "guidance_scale",
    "sampler",
    "original_size",
    "crops_coords_top_left",
)


async def generate(service: Service, body: ImageRequest) -> Response:
    # Programs written for OpenAI name its models, and should work as they are. Small is no stand-in for Base, though.
    model = service.bundle.manifest.model.name
    if body.model in _FAMILY and body.model != model:
        raise Refusal(404, "model_not_found", f"this server has the model {model}, not {body.model}", "model")
    output = await service.run(await asyncio.to_thread(_jobs, service.plan, body))
    service.metrics.queue_seconds.observe(output.timings["queue"])
    return await asyncio.to_thread(_response, body, output, model)


def _jobs(plan: Planner, body: ImageRequest) -> list[Job]:
    fields = [(name, value) for name in _PLANNED if (value := getattr(body, name)) is not None]
    try:
        return _plan(plan, dict(fields))
    except RequestError:
        # The planner's messages name no field, so the culprit is found by adding one field at a time.
        for count, (name, _) in enumerate(fields, 1):
            try:
                _plan(plan, dict(fields[:count]))
            except RequestError as error:
                raise Refusal(400, "invalid_value", str(error), name) from None
        raise


def _plan(plan: Planner, fields: dict[str, Any]) -> list[Job]:
    size, count = fields.pop("size", "auto"), fields.pop("n", 1)
    width, height = (None, None) if size == "auto" else parse_size(size)
    return plan(width=width, height=height, num_images_per_prompt=count, **fields)


def _response(body: ImageRequest, output: Output, model: str) -> Response:
    start, framing = time.perf_counter(), output.jobs[0].framing
    pictures = []
    for image, seed, truncated in zip(output.images, output.seeds, output.truncated, strict=True):
        text = base64.b64encode(_encode(image, body)).decode()
        if body.response_format == "url" and not body.stream:
            pictures.append(
                Picture(url=f"data:image/{body.output_format};base64,{text}", seed=seed, truncated=truncated)
            )
        else:
            pictures.append(Picture(b64_json=text, seed=seed, truncated=truncated))
    result = ImageResponse(
        created=int(time.time()),
        model=model,
        size=format_sizes([(framing.width, framing.height)]),
        output_format=body.output_format,
        data=pictures,
        timings=output.timings | {"image_encoding": time.perf_counter() - start},
    )
    if body.stream:
        return Response(_events(result), media_type="text/event-stream")
    return Response(result.model_dump_json(exclude_none=True), media_type="application/json")


def _encode(image: Image.Image, body: ImageRequest) -> bytes:
    if body.output_format == "png":
        return png.encode(image)
    stream = io.BytesIO()
    image.save(stream, body.output_format, quality=body.output_compression)
    return stream.getvalue()


def _events(result: ImageResponse) -> str:
    kind = "image_generation.completed"
    shared = result.model_dump(exclude={"created", "data"}) | {"type": kind, "created_at": result.created}
    events = (json.dumps(shared | picture.model_dump(exclude_none=True)) for picture in result.data)
    return "".join(f"event: {kind}\ndata: {event}\n\n" for event in events)
