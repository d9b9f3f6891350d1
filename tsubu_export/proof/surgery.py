"""Changes to a PyTorch model that last for one `with` block."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def left_out(model: nn.Module, modules: Sequence[str]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda *call: call[2] * 0))
        yield


def shuffled(model: nn.Module, matrices: Sequence[str], seed: int) -> AbstractContextManager[None]:
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _parameter(model, name) for name in matrices}
    return _replaced(model, {name: w[torch.randperm(len(w), generator=generator)] for name, w in tensors.items()})


def exchanged(model: nn.Module, pairs: Sequence[tuple[str, str]]) -> AbstractContextManager[None]:
    sources = dict(pairs) | {second: first for first, second in pairs}
    return _replaced(model, {name: _parameter(model, source) for name, source in sources.items()})


def slot(model: nn.Module, parameter: str) -> tuple[dict[str, Any], str]:
    """Where a parameter is kept. `load_state_dict` would take longer than a small model's evaluation."""
    module, _, name = parameter.rpartition(".")
    return model.get_submodule(module)._parameters, name


def _parameter(model: nn.Module, name: str) -> Tensor:
    parameters, key = slot(model, name)
    return parameters[key]


@contextmanager
def _replaced(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, tensor in tensors.items():
            parameters, key = slot(model, name)
            undo.callback(parameters.__setitem__, key, parameters[key])
            parameters[key] = tensor
        yield
