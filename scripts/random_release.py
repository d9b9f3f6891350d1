"""Write a release with random weights, for benchmarks and full-size checks. Its pictures mean nothing."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, Qwen2Tokenizer, Qwen3_5TextConfig, Qwen3_5TextModel

from scripts import release_files as files
from tsubu_export.model.dit import BASE, SMALL, DiT, DiTSpec

WORDS = """
a an the of in on at by with and or under over near from to is are its two three red green blue yellow white black
orange purple brown pink grey golden dark bright small large old young tall wooden beautiful detailed soft warm cold
blurry low high quality photo photograph painting drawing portrait landscape oil watercolor close up view style light
lighting background fox cat dog horse bird fish astronaut robot woman man child house castle lighthouse bridge city
street car boat table cup coffee flower flowers tree trees forest mountain mountains lake river sea beach field garden
sky clouds snow rain sun sunset moon night morning winter summer sitting standing riding running flying circle square
triangle A An The
"""


@dataclass(frozen=True)
class Shared:
    """What the models of one release have in common."""

    encoder: Qwen3_5TextConfig
    vae_widths: tuple[int, ...]
    vae_layers: int
    vae_groups: int
    buckets: tuple[files.Size, ...]
    end_token: int | None = None
    """Its id, where the vocabulary is to be as large as the real one."""


FULL = Shared(
    encoder=files.encoder_config(
        layers=12,
        head_dim=256,
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    ),
    vae_widths=(128, 128, 256, 256, 512),
    vae_layers=2,
    vae_groups=32,
    end_token=248_044,
    buckets=files.with_transposes(
        *[(512, 512), (512, 480), (576, 448), (576, 416), (608, 416)],
        *[(640, 384), (704, 352), (768, 320), (832, 288), (960, 256)],
    ),
)
TOY = Shared(
    encoder=files.encoder_config(
        layers=4,
        head_dim=32,
        vocab_size=1280,
        hidden_size=48,
        intermediate_size=80,
        num_attention_heads=4,
        num_key_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    vae_widths=(8, 8, 16, 16, 32),
    vae_layers=1,
    vae_groups=4,
    buckets=files.with_transposes((128, 128), (160, 96)),
)
TINY = DiTSpec(width=64, heads=2, depth=2, middle_depth=2, ffn=160, adapter_ffn=160, text_width=48)

# The folder, the snapshot's step, the DiT and the rest.
MODELS = {
    "small": ("small", 467_813, SMALL, FULL),
    "base": ("base", 233_907, BASE, FULL),
    "tiny": ("small", 1000, TINY, TOY),
}


def random_tensor(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Noise at the scale that keeps this parameter's output of order one."""
    noise = torch.randn(shape, generator=generator)
    if name == "embed_tokens.weight":
        return noise
    if name.endswith(("modulation_offset", "A_log", "dt_bias")):
        return 0.3 * noise - (2 if name.endswith("dt_bias") else 0)  # a state that lasts for several tokens
    if len(shape) > 1:
        damped = name.endswith(("modulation.weight", "conv_out.weight", "conv2.weight", "to_out.0.weight"))
        return noise.mul_((0.5 if damped else 1) * shape[1:].numel() ** -0.5)
    # Qwen3.5 stores its norms' scales less one, except in the linear attention's own norm.
    around_zero = name.endswith("bias") or (name.startswith("layers.") and "linear_attn" not in name)
    return 0.1 * noise + (0 if around_zero else 1)


def random_weights(model: nn.Module, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {name: random_tensor(name, tensor.shape, generator) for name, tensor in model.state_dict().items()}


def random_encoder_weights(config: Qwen3_5TextConfig, seed: int) -> dict[str, Tensor]:
    with torch.device("meta"):
        encoder = Qwen3_5TextModel(config)
    del encoder.norm
    return random_weights(encoder, seed)


def random_tokenizer(end_token: int | None, seed: int) -> PreTrainedTokenizerBase:
    """WORDS as whole tokens, then random merges up to the end token, so that it loads as slowly as the real one."""
    trained = files.train_tokenizer(WORDS.split())
    if end_token is None:
        return trained
    model = json.loads(trained.backend_tokenizer.to_str())["model"]
    tokens = dict.fromkeys(token for token in model["vocab"] if token != trained.eos_token)
    merges: list[Any] = [tuple(pair) for pair in model["merges"]]
    pieces, choose = list(tokens), random.Random(seed).choice
    while len(tokens) < end_token:
        left, right = choose(pieces), choose(pieces)
        if left + right not in tokens:
            tokens[left + right] = None
            merges.append((left, right))
            if len(left + right) <= 5:  # which keeps the mean length near the real one's, about 8 bytes
                pieces.append(left + right)
    return Qwen2Tokenizer({token: id for id, token in enumerate([*tokens, trained.eos_token])}, merges)


def write_random_release(root: Path, model: str = "tiny", seed: int = 0) -> Path:
    """Add `model` to the release at `root`, keeping an encoder and a VAE that are there. Returns `root`."""
    folder, step, spec, shared = MODELS[model]
    boundary_mean, mean, log_std = 0.2 * torch.randn(3, files.CHANNELS, generator=torch.Generator().manual_seed(seed))
    with torch.device("meta"):
        dit = DiT(spec)
        vae = files.make_vae(shared.vae_widths, shared.vae_layers, shared.vae_groups)

    # Each part's JSON file is written last, so an interrupted part is written again.
    if not (root / files.ENCODER_FOLDER / "tsubudit-qwen.json").exists():
        weights = random_encoder_weights(shared.encoder, seed + 1)
        files.write_encoder(root, shared.encoder, weights, random_tokenizer(shared.end_token, seed))
    if not (root / files.VAE_FOLDER / "config.json").exists():
        vae.load_state_dict(random_weights(vae, seed + 2), assign=True)
        files.write_vae(root, vae, mean, log_std.exp())
    files.write_snapshot(
        root, folder, step, spec, random_weights(dit, seed + 3), boundary_mean, shared.buckets, untrained=True
    )
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the release's folder; small and base can share one")
    parser.add_argument("--model", choices=MODELS, default="small", help="tiny is a toy size, written as small")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(write_random_release(arguments.out, arguments.model, arguments.seed))


if __name__ == "__main__":
    main()
