"""Watches the inputs of a layer, and then gives the arguments of the eight-bit layer that suits them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsubu_export.quantisation.layers import rotate, rotation
from tsubu_export.quantisation.rounding import TINY, round_with_feedback

_FLOOR = 1e-4
"""A channel's power counts as at least this share of the mean, since other prompts may wake a quiet one."""


class Moments:
    """For `layers.Linear`."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self._layer, self._dtype, self._count = layer, dtype, 0
        self._sum, self._products = torch.zeros(layer.in_features), torch.zeros(layer.in_features, layer.in_features)
        self._origin = torch.zeros(layer.in_features)
        """The sums are taken about it. About zero, FP32 would lose the variance of a huge, steady channel."""

    def watch(self, x: Tensor) -> None:
        x = x.flatten(0, -2)
        if not self._count:
            self._origin = x.mean(0)
        x = x - self._origin
        self._count += len(x)
        self._sum += x.sum(0)
        self._products += F.linear(x.T, x.T)  # which `fast_products` can speed up

    def fit(self) -> dict[str, Any]:
        weight, offset = self._layer.weight, self._sum / self._count
        mean, covariance = self._origin + offset, self._products / self._count - offset.outer(offset)
        power, gain = _floored(covariance.diag()), _floored(weight.square().mean(0))
        # Each channel's input and weights get the same size, which makes the two rounding errors smallest together.
        smoothing = (gain / power) ** 0.25
        smoothing /= (power * smoothing.square()).mean().sqrt()  # near 1, and so far from the ends of FP16
        moments = covariance * smoothing.outer(smoothing)
        matrix = rotation(len(mean), self._dtype)
        undone = rotate(weight / smoothing, None if matrix is None else matrix * len(matrix))
        codes, scales = round_with_feedback(undone, rotate(rotate(moments, matrix).T, matrix), self._dtype)
        bias = self._layer.bias + weight @ mean
        return {"codes": codes, "scales": scales, "bias": bias, "smoothing": smoothing, "shift": -mean * smoothing}


class Range:
    """For `layers.Convolution`."""

    def __init__(self) -> None:
        self._low, self._high = 0.0, 0.0

    def watch(self, x: Tensor) -> None:
        # `min` and `max` would first copy a tensor that has its channels last.
        self._low, self._high = min(self._low, float(x.amin())), max(self._high, float(x.amax()))

    def fit(self) -> dict[str, Any]:
        step = (self._high - self._low) / 255 + TINY
        return {"step": step, "zero": round(-self._low / step)}


def _floored(powers: Tensor) -> Tensor:
    powers = powers.clamp(min=0)
    return powers + _FLOOR * powers.mean() + 1e-12
