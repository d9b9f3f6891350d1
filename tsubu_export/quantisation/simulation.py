"""A release's models with eight-bit layers in place of their own."""

import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tsubu_export.model.dit import DiT
from tsubu_export.model.layers import CrossAttention
from tsubu_export.quantisation import layers
from tsubu_export.reference.models import Models

type StagePlan = dict[str, dict[str, Any]]
"""For each layer that has eight bits, by its role, what calibration found for it."""
type Plan = dict[str, StagePlan]


def save_plan(plan: Plan, path: Path) -> None:
    torch.save(plan, path)


def load_plan(path: Path) -> Plan:
    return torch.load(path, weights_only=True)


def quantised_layers(models: Models, stage: str, plan: StagePlan) -> dict[str, layers.Quantised]:
    if stage == "encoder":
        return {role: layers.StoredLinear(models.encoder.get_submodule(role)) for role in plan}
    if stage == "decoder":
        return {role: layers.Convolution(models.vae.get_submodule(role), **found) for role, found in plan.items()}
    return {role: layers.Linear(**found) for role, found in plan.items()}


class Simulation(Models):
    """The empty prompt's encoding and cross-attention are constants in a bundle, so here too they stay exact."""

    def __init__(self, exact: Models, plan: Plan) -> None:
        super().__init__(exact.release)
        self._exact, self._plan = exact, plan

    @cached_property
    def dit(self) -> DiT:
        dit = self._swapped(self._exact.dit, "step")
        for role, layer in dit.named_modules():
            if isinstance(layer, CrossAttention):
                layer.register_forward_hook(partial(_read_empty_exactly, self._exact.dit.get_submodule(role)))
        return dit

    @cached_property
    def encoder(self) -> Any:
        exact = self._exact.encoder
        encoder = self._swapped(exact, "encoder", embed_tokens=layers.Embedding(exact.embed_tokens))
        encoder.register_forward_hook(partial(_encode_empty_exactly, self.empty_hidden), with_kwargs=True)
        return encoder

    @cached_property
    def vae(self) -> Any:
        return self._swapped(self._exact.vae, "decoder")

    @cached_property
    def tokenizer(self) -> Any:
        return self._exact.tokenizer

    @cached_property
    def empty_hidden(self) -> Tensor:
        return self._exact.empty_hidden

    def _swapped(self, model: Any, stage: str, **others: nn.Module) -> Any:
        new = quantised_layers(self._exact, stage, self._plan.get(stage, {})) | others
        return copy.deepcopy(model, {id(model.get_submodule(role)): layer for role, layer in new.items()})


def _read_empty_exactly(exact: nn.Module, _: nn.Module, inputs: tuple[Tensor, Tensor, Tensor], read: Tensor) -> Tensor:
    x, text, valid = inputs
    empty = valid.sum(1) == 1
    return torch.where(empty[:, None, None], exact(x[:, :1], text, valid), read) if empty.any() else read


def _encode_empty_exactly(exact: Tensor, _: nn.Module, __: Any, named: dict[str, Any], output: Any) -> None:
    """Only prompts come with a mask. The encoder's own check has none."""
    if (valid := named.get("attention_mask")) is not None:
        output.last_hidden_state[valid.sum(1) == 1, :1] = exact.to(output.last_hidden_state.dtype)
