"""Turns checked files into PyTorch models, as the model card's recipe would."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.model.dit import DiT, DiTSpec
from tsubu_export.release.files import FRESH_COPY, JOIN, check_values, open_tensors, read_object, read_shapes, some
from tsubu_export.release.reading import Reading
from tsubu_export.release.sources import VAE_CONFIG, VAE_WEIGHTS
from tsubu_export.release.tuning import Tuning

if TYPE_CHECKING:
    from diffusers import AutoencoderKL
    from transformers import PreTrainedTokenizerBase, Qwen3_5TextModel


def read_dit(path: Path, names: Iterable[str], dtype: torch.dtype) -> dict[str, Tensor]:
    """By stored name."""
    stored = {}
    with open_tensors(path) as file:
        for name in names:
            parts = {part: file.get_tensor(part) for part in name.split(JOIN)}
            check_values(parts, "DiT", path)
            stored[name] = torch.cat([*parts.values()]).to(dtype)
    return stored


def load_dit(path: Path, spec: DiTSpec, reading: Reading, tuning: Tuning) -> DiT:
    with torch.device("meta"):
        model = DiT(spec)
    stored = read_dit(path, reading.names.values(), torch.float32)
    model.load_state_dict(tuning.apply(reading.parameters(stored, model.state_dict()), reading), assign=True)
    return model.eval().requires_grad_(False)


def load_encoder(path: Path, text_config: dict[str, Any]) -> "Qwen3_5TextModel":
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    with _refusing("text encoder's configuration", path.parent), torch.device("meta"):
        model: Any = Qwen3_5TextModel(Qwen3_5TextConfig.from_dict(text_config))
    model.norm = torch.nn.Identity()
    model.rotary_emb = type(model.rotary_emb)(model.config)  # its buffers are computed, not stored
    model.to(dtype=torch.bfloat16)  # rounds inv_freq too, as in training
    state = _read_tensors(path)
    check_values(state, "text encoder", path, pretrained=True)
    return _assign(model, state, torch.bfloat16, "text encoder", path)


def tokenizer_files(folder: Path) -> list[Path]:
    return [*folder.glob("[!.]*.json"), *folder.glob("[!.]*.txt")]


def load_tokenizer(folder: Path, encoder_weights: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    # Transformers rejects a BOM, so it reads a clean copy of the data files.
    with _refusing("tokenizer", folder), tempfile.TemporaryDirectory() as copy:
        for path in tokenizer_files(folder):
            Path(copy, path.name).write_text(path.read_text(encoding="utf-8-sig"), encoding="utf-8")
        tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, local_files_only=True)
    # With its vocabulary file gone, Transformers returns a tokenizer that drops every word.
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        raise ReleaseError(f"The tokenizer in {folder} lacks its vocabulary or its EOS token. {FRESH_COPY}")
    rows = read_shapes(encoder_weights).get("embed_tokens.weight", (0,))[0]
    if (last := max(tokenizer.get_vocab().values())) >= rows:
        raise ReleaseError(
            f"The tokenizer in {folder} has ids up to {last}, and the text encoder has {rows} embeddings. "
            "Check that the release's files belong together."
        )
    return tokenizer


def load_vae(folder: Path) -> "AutoencoderKL":
    from diffusers import AutoencoderKL

    config, path = read_object(folder / VAE_CONFIG), folder / VAE_WEIGHTS
    with _refusing("VAE's configuration", folder), torch.device("meta"):
        model: Any = AutoencoderKL.from_config(config)
    state = {_current_name(name): tensor for name, tensor in _read_tensors(path).items()}
    for half, prefixes in (("decoder", ("decoder", "post_quant")), ("encoder", ("encoder", "quant"))):
        used = {name: tensor for name, tensor in state.items() if name.startswith(prefixes)}
        check_values(used, f"VAE {half}", path, pretrained=True)
    return _assign(model, state, torch.float32, "VAE", path)


def _current_name(name: str) -> str:
    """VAEs that early Diffusers saved have other names in their attention blocks."""
    old = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
    return ".".join(old.get(part, part) for part in name.split("."))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}  # memory-mapped


@contextmanager
def _refusing(part: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries report bad files with every exception type, Exception included
        detail = " ".join(str(error).split())[:300].rstrip(".")
        raise ReleaseError(f"The {part} in {folder} can't be loaded: {detail}. {FRESH_COPY}") from error


def _assign(model: Any, state: dict[str, Tensor], dtype: torch.dtype, stage: str, path: Path) -> Any:
    """Fills a model that was made on the meta device."""
    empty = model.state_dict()
    faults = {
        "missing": empty.keys() - state.keys(),
        "unexpected": state.keys() - empty.keys(),
        "of the wrong shape": {name for name in state.keys() & empty.keys() if state[name].shape != empty[name].shape},
    }
    if found := [f"{kind}: {some(sorted(names))}" for kind, names in faults.items() if names]:
        raise ReleaseError(
            f"The {stage}'s tensors in {path} don't fit its configuration ({'; '.join(found)}). {FRESH_COPY}"
        )
    model.load_state_dict({name: tensor.to(dtype) for name, tensor in state.items()}, assign=True)
    return model.eval().requires_grad_(False)
