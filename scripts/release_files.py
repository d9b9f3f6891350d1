"""The parts of a release and where they go, for the scripts that make one."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase, Qwen2Tokenizer, Qwen3_5TextConfig

from tsubu_export.model.dit import DiTSpec

ENCODER_FOLDER = "artifacts/qwen-truncated"
VAE_FOLDER = "vae"
CHANNELS = 32

type Size = tuple[int, int]
"""Width, then height."""

type Vae = Any
"""An AutoencoderKL, whose methods Diffusers hides from type checkers."""


def with_transposes(*sizes: Size) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(size for width, height in sizes for size in ((width, height), (height, width))))


def train_tokenizer(words: Iterable[str]) -> PreTrainedTokenizerBase:
    """A byte-level BPE in which each of `words` is one token, with or without a space before it."""
    texts = [text for word in words for text in (word, f" {word}")]
    # The vocabulary size is only a ceiling: merging ends when every word is whole.
    return Qwen2Tokenizer().train_new_from_iterator(texts, vocab_size=100_000, show_progress=False)


def encoder_config(layers: int, head_dim: int, **sizes: Any) -> Qwen3_5TextConfig:
    """Qwen3.5's layer pattern and RoPE at any size."""
    pairs = head_dim // 8
    return Qwen3_5TextConfig(
        num_hidden_layers=layers,
        layer_types=["full_attention" if index % 4 == 3 else "linear_attention" for index in range(layers)],
        head_dim=head_dim,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3],
        },
        **sizes,
    )


def make_vae(widths: Sequence[int], layers: int, groups: int) -> Vae:
    """The real VAE's architecture, 16x with attention at the lowest resolution, at five given widths."""
    return AutoencoderKL(
        block_out_channels=tuple(widths),
        down_block_types=("DownEncoderBlock2D",) * 4 + ("AttnDownEncoderBlock2D",),
        up_block_types=("AttnUpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 4,
        layers_per_block=layers,
        norm_num_groups=groups,
        latent_channels=CHANNELS,
    )


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_weights(path: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.to(dtype).contiguous() for name, tensor in weights.items()}, path)


def write_encoder(
    root: Path, config: Qwen3_5TextConfig, weights: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerBase
) -> None:
    folder = root / ENCODER_FOLDER
    write_weights(folder / "model.safetensors", weights, torch.bfloat16)
    tokenizer.save_pretrained(folder / "tokenizer")
    write_json(folder / "tsubudit-qwen.json", {"text_config": config.to_dict()})


def write_vae(root: Path, vae: Vae, mean: Tensor, std: Tensor, dtype: torch.dtype = torch.float32) -> None:
    folder = root / VAE_FOLDER
    write_weights(folder / "diffusion_pytorch_model.safetensors", vae.state_dict(), dtype)
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    vae.save_config(folder)


def write_snapshot(
    root: Path,
    model: str,
    step: int,
    spec: DiTSpec,
    weights: Mapping[str, Tensor],
    mean: Tensor,
    sizes: Iterable[Size],
    **notes: Any,
) -> Path:
    """One EMA snapshot, whose VAE is the release's own. `notes` go into its metadata."""
    folder = root / model / "snapshots" / f"snapshot-{step:08d}"
    write_weights(folder / "ema.safetensors", weights, torch.bfloat16)
    metadata = {
        "model_spec": {
            "hidden_size": spec.width,
            "num_heads": spec.heads,
            "depth": spec.depth,
            "middle_depth": spec.middle_depth,
            "ffn_size": spec.ffn,
        },
        "boundary_mean": mean.tolist(),
        "model_lock": {"models": {"vae": {"id": VAE_FOLDER, "revision": None}}},
        "buckets": [{"width": width, "height": height} for width, height in sizes],
        **notes,
    }
    write_json(folder / "metadata.json", metadata)
    names = ("ema.safetensors", "metadata.json")
    hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
    write_json(folder / "integrity.json", hashes)
    return folder
