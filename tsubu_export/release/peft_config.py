"""What PEFT's adapter_config.json says about how a LoRA is merged."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tsubu_export.errors import ReleaseError
from tsubu_export.model.dit import DiT
from tsubu_export.release import files
from tsubu_export.release.options import TrainedOn

CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
MERGE_IT_YOURSELF = "Merge it with the library that trained it, and pass the result as --weights."

_WRAPPER = re.compile(r"^((module|_orig_mod|base_model\.model)\.)*((transformer|unet|diffusion_model)\.)?|_orig_mod\.")
_HARMLESS = {"use_rslora", "eva_config", "runtime_config"}
_VARIANT = re.compile(r"use_.+|.+_config|alora_invocation_tokens|layer_replication|target_parameters|trainable_token.+")
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Initialisations. Others, such as PiSSA, train against weights that they have changed."""
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    r: PositiveInt
    lora_alpha: _Alpha
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], _Alpha] | None = None
    bias: str = "none"
    modules_to_save: list[str] | None = None
    auto_mapping: dict[str, Any] | None = None

    @property
    def saves_whole_tensors(self) -> bool:
        return self.bias != "none" or bool(self.modules_to_save)

    @property
    def trained_on(self) -> TrainedOn | None:
        """PEFT notes the module of the class that it wrapped. Another module could be a wrapper of either model."""
        return "tsubu" if (self.auto_mapping or {}).get("parent_library") == DiT.__module__ else None

    def rank(self, module: str) -> float:
        return _for_module(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        alpha, rank = _for_module(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _for_module(patterns: dict[re.Pattern[str], Any] | None, module: str, default: float) -> float:
    """As in PEFT, the first pattern that matches the end of the name, from its start or from a dot."""
    name = _WRAPPER.sub("", module)
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    fitting = (value for key, value in (patterns or {}).items() if any(key.fullmatch(name, at) for at in starts))
    return next(fitting, default)


def read_config(weights: Path, metadata: dict[str, str]) -> PeftConfig | None:
    """From the file's own header, where Diffusers puts it, or else from beside the file."""
    if embedded := metadata.get("lora_adapter_metadata"):
        place = weights
        with files.reading(weights, "has a lora_adapter_metadata that is not valid JSON", "Save it again."):
            settings = dict(json.loads(embedded))
        settings = {key.rpartition(".")[2]: value for key, value in settings.items()}
    elif (place := weights.with_name(CONFIG)).exists() and not _is_anothers(weights):
        settings = files.read_object(place, files.OWN_FILE)
    else:
        return None
    _refuse_other_kinds(settings, place)
    try:
        return PeftConfig.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise ReleaseError(f"{place} has no usable {first['loc'][0]}: {first['msg']}. {files.OWN_FILE}") from None


def _is_anothers(weights: Path) -> bool:
    """A folder's configuration belongs to PEFT's own file, where that is there."""
    return weights.name != PEFT_WEIGHTS and weights.with_name(PEFT_WEIGHTS).exists()


def _refuse_other_kinds(settings: dict[str, Any], place: Path) -> None:
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise ReleaseError(f"{place} is of the kind {kind}, and tsubu merges only LoRA. {MERGE_IT_YOURSELF}")
    if variants := [
        key for key, value in settings.items() if value and _VARIANT.fullmatch(key) and key not in _HARMLESS
    ]:
        variant = "use_dora (DoRA)" if "use_dora" in variants else variants[0]
        raise ReleaseError(f"{place} sets {variant}, and tsubu merges only plain LoRA. {MERGE_IT_YOURSELF}")
    if (start := settings.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise ReleaseError(
            f"{place} has init_lora_weights={start!r}, so it was trained against changed weights. {MERGE_IT_YOURSELF}"
        )
