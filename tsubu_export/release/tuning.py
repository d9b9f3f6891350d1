"""A user's own weights and adapters, laid over a release's DiT in FP32.

The proof is about the release. These take its reading, or the card's layout if they come from tsubu's PyTorch model.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tsubu_export.errors import ReleaseError
from tsubu_export.release import files, inventory
from tsubu_export.release.adapters import Adapter, read_adapter
from tsubu_export.release.binding import Binding, left_out, stored_constants
from tsubu_export.release.files import JOIN, Shape
from tsubu_export.release.naming import Match, Naming, matches
from tsubu_export.release.options import ReleaseOptions, TrainedOn
from tsubu_export.release.reading import Reading
from tsubu_runtime.process.paths import expand_home

TUNED_PARTS = ("weights", "adapters")
"""Their keys among a release's digests."""
_CLEARLY_NEARER = 0.5
"""Of squared distances. Rows in the wrong order are as far from the release's as unrelated ones."""
type State = dict[str, Tensor]


@dataclass(frozen=True)
class OwnWeights:
    path: Path
    digest: str
    shapes: dict[str, Shape] = field(repr=False)  # less the buffers that play no part


@dataclass(frozen=True)
class Tuning:
    weights: OwnWeights | None
    adapters: tuple[Adapter, ...]
    trained_on: TrainedOn | None
    stored_shapes: dict[str, Shape] = field(repr=False)
    role_shapes: dict[str, Shape] = field(repr=False)

    def digests(self, snapshot: str) -> dict[str, str]:
        """What it changes among a release's digests, given that of the snapshot's file."""
        parts = self.weights and self.weights.digest, [adapter.digest for adapter in self.adapters]
        own = {name: files.digest_of(part) for name, part in zip(TUNED_PARTS, parts, strict=True) if part}
        return own and {"dit": files.digest_of(snapshot, own, self.trained_on), "snapshot": snapshot, **own}

    def check_names(self, reading: Reading) -> None:
        if self.weights:
            self._matches(self.weights, reading)
        for adapter in self.adapters:
            self._matches(adapter, reading)

    def apply(self, release: State, reading: Reading) -> State:
        """`release` is the state dict that `reading` gave. It is not changed."""
        base = self._own_state(self.weights, release, reading) if self.weights else release
        state = dict(base)
        for adapter in self.adapters:
            found = self._matches(adapter, reading)
            if not found[0].agrees_with(found[-1]):
                raise _ambiguous(adapter.path)
            _merge(adapter, found[0], base, state)
        return state

    def _matches(self, file: OwnWeights | Adapter, reading: Reading) -> list[Match]:
        """One, or two if the names fit both models and nothing says which it was trained on."""
        namings = [
            Naming("release", reading, self.stored_shapes),
            Naming("tsubu", Reading({role: role for role in self.role_shapes}), self.role_shapes),
        ]
        found = matches(file.path, file.shapes, namings, whole=isinstance(file, OwnWeights))
        said = (file.trained_on if isinstance(file, Adapter) else None) or self.trained_on
        return [match for match in found if match.naming.trained_on == said] or found

    def _own_state(self, weights: OwnWeights, release: State, reading: Reading) -> State:
        found = self._matches(weights, reading)
        with files.open_tensors(weights.path, files.OWN_TENSORS) as file:
            tensors = {name: file.get_tensor(name) for name in weights.shapes}
            files.check_values(tensors, "DiT", weights.path)

            def state(match: Match) -> State:
                return dict(match.parameters(lambda name: tensors[name].float(), release))

            states = list(map(state, found[:1] if found[0].agrees_with(found[-1]) else found))
        if files.file_digest(weights.path) != weights.digest:
            raise ReleaseError(f"{weights.path} changed while it was read. Use a file that training no longer writes.")
        if len(states) == 1:
            return states[0]
        first, second = states
        # A fine-tune stays near the weights that it started from.
        disputed = [role for role in release if not torch.equal(first[role], second[role])]
        one, other = (sum(float((each[r] - release[r]).square().sum()) for r in disputed) for each in (first, second))
        if min(one, other) > _CLEARLY_NEARER * max(one, other):
            raise _ambiguous(weights.path)
        return first if one < other else second


def _merge(adapter: Adapter, match: Match, base: State, state: State) -> None:
    """A tensor that was trained whole counts by its change from `base`, so that scales and other adapters work."""

    def added(name: str) -> Tensor:
        return adapter.scale * adapter.saved[name] if name in adapter.saved else adapter.updates[name].delta()

    def share_removed(name: str) -> Tensor:
        return torch.full(shapes[name], adapter.scale * (name in adapter.saved))

    shapes = adapter.shapes
    if adapter.saved:
        for role, share in match.parameters(share_removed, base):
            state[role] = state[role] - share * base[role]
    for role, delta in match.parameters(added, base):
        state[role] = state[role] + delta
        if not state[role].isfinite().all():
            raise ReleaseError(f"{adapter.path} takes {role} past the range of FP32. Check its scale.")


def _ambiguous(path: Path) -> ReleaseError:
    return ReleaseError(
        f"The names in {path} fit both the release and tsubu's PyTorch model, and the proof found that those two "
        "arrange these tensors differently. Say which it came from, with --trained-on release or --trained-on tsubu."
    )


def open_tuning(
    options: ReleaseOptions, binding: Binding, shapes: dict[str, Shape], boundary_mean: tuple[float, ...]
) -> Tuning:
    """`shapes` are those of the release's tensors. A file that can't fit is refused here, before any long work."""
    tuning = Tuning(
        weights=None if options.weights is None else _open_weights(options.weights, binding, boundary_mean),
        adapters=tuple(map(read_adapter, options.loras)),
        trained_on=options.trained_on,
        stored_shapes={part: shapes[part] for name in binding.names.values() for part in name.split(JOIN)},
        role_shapes=dict(inventory.role_shapes(binding.spec)),
    )
    tuning.check_names(Reading(binding.names))
    return tuning


def _open_weights(option: str, binding: Binding, boundary_mean: tuple[float, ...]) -> OwnWeights:
    path = files.own_tensor_file(expand_home(option), "--weights", "ema.safetensors", "model.safetensors")
    shapes = files.read_shapes(path, files.OWN_TENSORS)
    if lora := [name for name in shapes if re.search(r"\.lora[._]", name)]:
        raise ReleaseError(
            f"{path} holds an unmerged LoRA ({lora[0]}). Pass an adapter as --lora, or merge it first, as PEFT's "
            "merge_and_unload() does."
        )
    unused = stored_constants(path, boundary_mean) | left_out(shapes, binding.key_map)
    return OwnWeights(path, files.file_digest(path), {name: shapes[name] for name in shapes if name not in unused})
