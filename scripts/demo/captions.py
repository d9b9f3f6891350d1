"""The demo's captions, and the frozen random encoder that reads them."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import Qwen3_5TextModel

from scripts import release_files as files
from scripts.demo.pictures import SCENES
from scripts.random_release import random_encoder_weights

CAPTIONS = (*(scene.caption for scene in SCENES), "")
EMPTY = len(SCENES)
TEXT_WIDTH = 48


def make_encoder(root: Path, seed: int) -> tuple[Tensor, Tensor]:
    """Write the encoder, and return its hidden states [91, L, 48] and mask [91, L] for CAPTIONS."""
    tokenizer = files.train_tokenizer(sorted({word for caption in CAPTIONS for word in caption.split()}))
    config = files.encoder_config(
        layers=4,
        head_dim=32,
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    )
    weights = random_encoder_weights(config, seed)
    files.write_encoder(root, config, weights, tokenizer)

    encoder = Qwen3_5TextModel(config)
    encoder.set_submodule("norm", torch.nn.Identity())
    encoder.bfloat16().eval().requires_grad_(False).load_state_dict(weights)
    texts = [caption + str(tokenizer.eos_token) for caption in CAPTIONS]
    tokens = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    valid = tokens.attention_mask.bool()
    return encoder(tokens.input_ids, attention_mask=valid, use_cache=False).last_hidden_state.float(), valid
