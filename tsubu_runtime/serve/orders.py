"""From a request's body to its jobs, with what its reply needs to know."""

import time
from dataclasses import dataclass, field
from typing import Any

from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.request import pictures
from tsubu_runtime.request.edits import Edit, nearest_bucket
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.serve import canvas, sizes
from tsubu_runtime.serve.errors import Refusal, file_too_large
from tsubu_runtime.serve.schema import EditRequest, Format, ImageRequest, VariationRequest
from tsubu_runtime.serve.service import Service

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
_FOR_THE_REPLY = {"response_format", "output_format", "output_compression", "stream", "partial_images"}


@dataclass(frozen=True)
class Order:
    """It waits in the queue in place of the body, which may be large."""

    jobs: list[Job]
    size: Size
    """Of the pictures in the reply."""
    response_format: str | None
    output_format: Format
    output_compression: int
    stream: bool
    partial_images: int
    source: Edit | None = None
    """The upload, at the reply's size."""
    timings: dict[str, float] = field(default_factory=dict)

    @property
    def bucket(self) -> Size:
        return self.jobs[0].framing.width, self.jobs[0].framing.height


def generation(service: Service, body: ImageRequest) -> Order:
    _check_model(service, body)
    size = sizes.accept(body.size, service.plan.sizes, service.settings.fit_sizes)
    jobs = _jobs(service, body, nearest_bucket(size, service.plan.sizes))
    return Order(jobs, size, **body.model_dump(include=_FOR_THE_REPLY))


def edit(service: Service, body: VariationRequest) -> Order:
    start, buckets, fit_sizes = time.perf_counter(), service.plan.sizes, service.settings.fit_sizes
    _check_model(service, body)
    size = sizes.accept(body.size, buckets, fit_sizes)
    mask_file = body.mask if isinstance(body, EditRequest) else None
    _check_file(body.image, "image", "image")
    if mask_file is not None:
        _check_file(mask_file, "mask", "mask_image")

    mask = None if mask_file is None else canvas.read_mask(mask_file)
    picture = pictures.read(body.image)
    if mask is None and isinstance(body, EditRequest):
        mask = canvas.own_mask(picture)
    if body.size == "auto":
        size = sizes.following(picture.size, buckets, fit_sizes)
    source = canvas.prepare(picture, mask, body.strength, size)
    drawn = canvas.to_bucket(source, nearest_bucket(size, buckets))
    jobs = _jobs(service, body, drawn.size, image=drawn.pixels, mask_image=drawn.mask, strength=drawn.strength)
    timings = {"image_decoding": time.perf_counter() - start}
    return Order(jobs, size, **body.model_dump(include=_FOR_THE_REPLY), source=source, timings=timings)


def _check_model(service: Service, body: ImageRequest) -> None:
    # Programs written for OpenAI name its models, and should work as they are. Small is no stand-in for Base, though.
    model = service.bundle.manifest.model.name
    if body.model in _FAMILY and body.model != model:
        raise Refusal(404, "model_not_found", f"this server has the model {model}, not {body.model}", "model")


def _check_file(content: bytes, param: str, argument: str) -> None:
    if len(content) > pictures.MAX_BYTES:  # from a data URL; a form's file was stopped as it arrived
        raise file_too_large(param)
    pictures.check(content, argument)


def _jobs(service: Service, body: ImageRequest, bucket: Size, **editing: Any) -> list[Job]:
    arguments = body.model_dump(include=_AS_IN_PIPELINE, exclude_none=True)
    return service.plan(width=bucket[0], height=bucket[1], num_images_per_prompt=body.n, **arguments, **editing)
