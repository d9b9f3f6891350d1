"""Pictures that carry their parameters, in the form that Stable Diffusion tools read."""

import io

import numpy as np
from PIL import Image, PngImagePlugin

from tsubu_runtime.jobs import Job
from tsubu_runtime.manifest import Manifest


def parameters(job: Job, manifest: Manifest) -> str:
    framing = job.framing
    fields = {
        "Steps": job.steps,
        "Sampler": manifest.samplers[job.sampler].label,
        "CFG scale": job.guidance,
        "Seed": job.seed,
        "Size": f"{framing.width}x{framing.height}",
        "Model hash": manifest.model.hash,
        "Model": manifest.model.name,
    }
    if job.latent is not None:
        del fields["Seed"]
    if (framing.original_width, framing.original_height) != (framing.width, framing.height):
        fields["Original size"] = f"{framing.original_width}x{framing.original_height}"
        fields |= {"Crop top": framing.top, "Crop left": framing.left}
    settings = ", ".join(f"{name}: {value}" for name, value in fields.items())
    return f"{job.prompt.text}\nNegative prompt: {job.negative_prompt.text}\n{settings}"


def to_image(pixels: np.ndarray, text: str) -> Image.Image:
    """Its `save` writes `text` as the PNG chunk `parameters`."""
    image = Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
    chunks = PngImagePlugin.PngInfo()
    (chunks.add_text if text.isascii() else chunks.add_itxt)("parameters", text)
    image.info["parameters"] = text
    image.encoderinfo = {"pnginfo": chunks}
    return image


def encode(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1)  # several times faster than the default, and a few percent larger
    return stream.getvalue()
