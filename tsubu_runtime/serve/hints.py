"""What a client probably meant by a field that the API lacks."""

import difflib

from tsubu_runtime.serve.schema import EditRequest, ImageRequest

# Mostly the names in Diffusers, `tsubu-run`, the Stable Diffusion web UIs and hosted services.
_OTHER_NAMES = {
    "prompt": "text input inputs prompts text_prompts positive positive_prompt",
    "negative_prompt": "negative neg_prompt negative_text",
    "n": "count batch_size batch_count n_iter samples num_samples num_images num_outputs num_images_per_prompt",
    "size": "width height w h resolution dimensions image_size aspect_ratio",
    "seed": "random_seed noise_seed generator",
    "num_inference_steps": "steps num_steps n_steps inference_steps sampling_steps sample_steps",
    "guidance_scale": "cfg cfg_scale guidance scale true_cfg_scale",
    "sampler": "sampler_name sampler_index scheduler sample_method sampling_method",
    "crops_coords_top_left": "crop crop_top crop_left",
    "output_format": "format image_format output_type",
    "output_compression": "compression output_quality",
    "image": "images init_image init_images input_image source_image image_url file",
    "mask": "mask_image mask_url markup",
    "strength": "denoising_strength denoise image_strength prompt_strength",
}


def _letters(name: str) -> str:
    """The same for `cfg_scale`, `cfgScale` and `CFG-scale`."""
    return "".join(filter(str.isalnum, name.lower()))


_FIELDS = {_letters(name): field for field, names in _OTHER_NAMES.items() for name in names.split()}
_FIELDS |= {_letters(field): field for field in EditRequest.model_fields}


def remedy(unknown: str, kind: type[ImageRequest]) -> str:
    if unknown == "extra_body":  # only the Python clients unpack it
        return "put its fields beside 'prompt'"
    match [_FIELDS[name] for name in difflib.get_close_matches(_letters(unknown), _FIELDS, n=1, cutoff=0.8)]:
        case ["size"]:
            return "use 'size', as WIDTHxHEIGHT"
        case ["image"] if unknown == "images" and "image" in kind.model_fields:
            return "send either it or 'image'"
        case [field] if field in kind.model_fields:
            return f"use {field!r}"
        case ["image" | "mask"]:
            return "post to /v1/images/edits"
    return "leave it out"
