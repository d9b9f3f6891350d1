"""Turns checked files into PyTorch models, as the model card's recipe would."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.reference.dit import DiT, DiTSpec
from tsubu_export.release.files import open_tensors, some

if TYPE_CHECKING:
    from diffusers import AutoencoderKL
    from transformers import PreTrainedTokenizerBase, Qwen3_5TextModel

JOIN = " + "  # between stored tensors that fill one role together


def load_dit(path: Path, spec: DiTSpec, binding: Mapping[str, str]) -> DiT:
    with torch.device("meta"):
        model = DiT(spec)
    state = {}
    with open_tensors(path) as file:
        for role, empty in model.state_dict().items():
            parts = {name: file.get_tensor(name) for name in binding[role].split(JOIN)}
            _check_values(parts, "DiT", path)
            state[role] = torch.cat([*parts.values()]).float().reshape(empty.shape)
    model.load_state_dict(state, assign=True)
    return model.eval().requires_grad_(False)


def load_encoder(path: Path, text_config: dict[str, Any]) -> "Qwen3_5TextModel":
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    with _refusing("text encoder's configuration", path.parent), torch.device("meta"):
        model: Any = Qwen3_5TextModel(Qwen3_5TextConfig.from_dict(text_config))
    model.norm = torch.nn.Identity()
    model.rotary_emb = type(model.rotary_emb)(model.config)  # its buffers are computed, not stored
    model.to(dtype=torch.bfloat16)  # rounds inv_freq too, as in training
    with open_tensors(path) as file:
        state = {name: file.get_tensor(name) for name in file.offset_keys()}  # memory-mapped
    empty = model.state_dict()
    misshapen = [name for name in state if name in empty and state[name].shape != empty[name].shape]
    _check_names("text encoder", path, empty.keys() - state.keys(), state.keys() - empty.keys(), misshapen)
    _check_values(state, "text encoder", path)
    model.load_state_dict({name: tensor.bfloat16() for name, tensor in state.items()}, assign=True)
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    with _refusing("tokenizer", folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    # With its vocabulary file gone, Transformers returns a tokenizer that drops every word.
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        raise ReleaseError(f"The tokenizer in {folder} lacks its vocabulary or its EOS token. Download it again.")
    return tokenizer


def load_vae(folder: Path) -> "AutoencoderKL":
    from diffusers import AutoencoderKL

    with _refusing("VAE", folder):
        model, report = AutoencoderKL.from_pretrained(
            folder, use_safetensors=True, local_files_only=True, low_cpu_mem_usage=False, output_loading_info=True
        )
    _check_names("VAE", folder, report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"])
    used = {name: value for name, value in model.state_dict().items() if name.startswith(("decoder", "post_quant"))}
    _check_values(used, "VAE decoder", folder)
    return model.float().eval().requires_grad_(False)


@contextmanager
def _refusing(part: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries report bad files with every exception type, Exception included
        detail = " ".join(str(error).split())[:300].rstrip(".")
        raise ReleaseError(f"The {part} in {folder} can't be loaded: {detail}. Download it again.") from error


def _check_names(stage: str, path: Path, missing: Any, unexpected: Any, misshapen: Any) -> None:
    faults = {"missing": missing, "unexpected": unexpected, "of the wrong shape": misshapen}
    if found := [f"{kind}: {some(sorted(names))}" for kind, names in faults.items() if names]:
        raise ReleaseError(
            f"The {stage}'s tensors in {path} don't fit its configuration ({'; '.join(found)}). Download it again."
        )


def _check_values(tensors: Mapping[str, Tensor], stage: str, path: Path) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ReleaseError(f"The {stage} tensor {name} in {path} is {tensor.dtype}. Use unquantized weights.")
        # The extremes carry any NaN, and need no mask as large as the embedding table.
        if not all(extreme.isfinite() for extreme in torch.aminmax(tensor)):
            raise ReleaseError(f"The {stage} tensor {name} in {path} holds NaN or infinity. Use undamaged weights.")
