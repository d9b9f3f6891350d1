"""From a request's body to jobs, and from pictures to a response."""

import asyncio
import base64
import io
import json
import logging
import time

from fastapi import Response
from PIL import Image

from tsubu_runtime import png
from tsubu_runtime.batching import Unavailable
from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.request.edits import nearest_bucket
from tsubu_runtime.request.jobs import Job, Planner, format_sizes
from tsubu_runtime.serve import links, sizes
from tsubu_runtime.serve.errors import Refusal
from tsubu_runtime.serve.schema import ImageData, ImageRequest, ImageResponse
from tsubu_runtime.serve.service import Service

logger = logging.getLogger("tsubu")

_FAMILY = ("small", "base", "demo")
_AS_IN_PIPELINE = {
    "prompt",
    "negative_prompt",
    "seed",
    "num_inference_steps",
    "guidance_scale",
    "sampler",
    "tolerance",
    "original_size",
    "crops_coords_top_left",
}


async def generate(service: Service, body: ImageRequest, root: str) -> Response:
    """`root` is the server's address, for the links."""
    # Programs written for OpenAI name its models, and should work as they are. Small is no stand-in for Base, though.
    model = service.bundle.manifest.model.name
    if body.model in _FAMILY and body.model != model:
        raise Refusal(404, "model_not_found", f"this server has the model {model}, not {body.model}", "model")
    size = sizes.accept(body.size, service.plan.sizes, service.settings.fit_sizes)
    bucket = nearest_bucket(size, service.plan.sizes)
    output = await service.run(await asyncio.to_thread(_jobs, service.plan, body, bucket))
    service.metrics.queue_seconds.observe(output.timings["queue"])

    start = time.perf_counter()
    files = await asyncio.to_thread(lambda: [_encode(sizes.fit(image, size), body) for image in output.images])
    facts = zip(output.seeds, output.evaluations, output.truncated, strict=True)
    result = ImageResponse(
        created=int(time.time()),
        model=model,
        size=format_sizes([size]),
        resized_from=None if bucket == size else format_sizes([bucket]),
        output_format=body.output_format,
        data=[ImageData(seed=seed, evaluations=count, truncated=cut) for seed, count, cut in facts],
        timings=output.timings | {"image_encoding": time.perf_counter() - start},
    )
    if body.wants_url:
        await _add_links(result, files, service.store, root, body)
    return await asyncio.to_thread(_response, result, files, body)


def _jobs(plan: Planner, body: ImageRequest, bucket: Size) -> list[Job]:
    arguments = body.model_dump(include=_AS_IN_PIPELINE, exclude_none=True)
    return plan(width=bucket[0], height=bucket[1], num_images_per_prompt=body.n, **arguments)


def _encode(image: Image.Image, body: ImageRequest) -> bytes:
    if body.output_format == "png":
        return png.encode(image)
    stream = io.BytesIO()
    image.save(stream, body.output_format, quality=body.output_compression)
    return stream.getvalue()


async def _add_links(
    result: ImageResponse, files: list[bytes], store: links.LinkStore, root: str, body: ImageRequest
) -> None:
    try:
        names = await store.keep(files, body.output_format)
    except Unavailable as error:
        if not body.wants_b64_json:
            raise
        logger.warning("a reply has only b64_json: %s", error)
        return
    for picture, name in zip(result.data, names, strict=True):
        picture.url = f"{root}{links.FILES}/{name}"


def _response(result: ImageResponse, files: list[bytes], body: ImageRequest) -> Response:
    if body.wants_b64_json:
        for picture, content in zip(result.data, files, strict=True):
            picture.b64_json = base64.b64encode(content).decode()
    if body.stream:
        return Response(_events(result), media_type="text/event-stream")
    return Response(result.model_dump_json(exclude_none=True), media_type="application/json")


def _events(result: ImageResponse) -> str:
    kind = "image_generation.completed"
    shared = result.model_dump(exclude={"created", "data"}, exclude_none=True)
    shared |= {"type": kind, "created_at": result.created}
    events = (json.dumps(shared | picture.model_dump(exclude_none=True)) for picture in result.data)
    return "".join(f"event: {kind}\ndata: {event}\n\n" for event in events)
