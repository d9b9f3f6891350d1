"""How stored tensors become the reference DiT's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tsubu_runtime.bundle.manifest import SizeRounding


@dataclass(frozen=True)
class Layout:
    """Along `axis` of each role, the card's entry i is stored at `index[i]`."""

    roles: tuple[str, ...]
    axis: int
    index: tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    names: dict[str, str]  # role -> stored name
    transposed: tuple[str, ...] = ()  # roles
    layouts: tuple[Layout, ...] = ()
    size_rounding: SizeRounding = "float64"

    @property
    def rearranged(self) -> set[str]:
        """The roles that aren't stored as the card has them."""
        return {*self.transposed, *(role for layout in self.layouts for role in layout.roles)}

    def parameters(self, stored: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict with the roles and shapes of `like`. Tensors that no layout touches are not copied."""
        state = {role: stored[self.names[role]].reshape(tensor.shape) for role, tensor in like.items()}
        for role in filter(state.__contains__, self.transposed):
            state[role] = state[role].T.contiguous()
        for layout in self.layouts:
            index = torch.tensor(layout.index)
            for role in filter(state.__contains__, layout.roles):
                state[role] = state[role].index_select(layout.axis, index)
        return state
