"""Every product with a weight is written here, at the graph's precision and under the layer's role."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from tsubu_export.graphs.builder import Graph, Value


@dataclass(frozen=True)
class Product:
    """A layer's weight and bias, or what is cut or derived from them."""

    role: str
    weight: Tensor  # [outputs, inputs, ...]
    bias: Tensor | None
    suffix: str = ""

    @classmethod
    def of(cls, graph: Graph, layer: nn.Linear | nn.Conv2d) -> Product:
        return cls(graph.role(layer), layer.weight, layer.bias)

    def derive(self, suffix: str, change: Callable[[Tensor], Tensor]) -> Product:
        """`change` picks or orders the outputs, so it applies to the weight and the bias alike."""
        bias = None if self.bias is None else change(self.bias)
        return Product(self.role, change(self.weight), bias, f"{self.suffix}.{suffix}")

    def cut(self, *names: str) -> list[Product]:
        """A fused projection as equal parts. Separate products spare a copy of its result."""

        def part(index: int) -> Product:
            return self.derive(names[index], lambda outputs: outputs.chunk(len(names))[index])

        return [part(index) for index in range(len(names))]

    def flattened(self) -> Product:
        """A convolution over whole patches as a matrix."""
        return replace(self, weight=self.weight.flatten(1))

    def matmul(self, x: Value) -> Value:
        """[..., inputs] to [..., outputs]. The weight is stored transposed."""
        y = x.autocast().op("MatMul", self._weight(x.graph, self.weight.T), role=self.role + self.suffix)
        return y if self.bias is None else y + self._bias(x.graph, self.bias)

    def pointwise(self, x: Value) -> Value:
        """`matmul` as a 1x1 convolution of [B, inputs, H, W]. The weight's bytes are the same, so files are shared."""
        weight = self._weight(x.graph, self.weight.T[..., None, None]).transpose(1, 0, 2, 3)
        return self._apply("Conv", x, weight)

    def convolve(self, x: Value, operator: str = "Conv", **attributes: Any) -> Value:
        return self._apply(operator, x, self._weight(x.graph, self.weight), **attributes)

    def _apply(self, operator: str, x: Value, weight: Value, **attributes: Any) -> Value:
        bias = [] if self.bias is None else [self._bias(x.graph, self.bias)]
        return x.autocast().op(operator, weight, *bias, role=self.role + self.suffix, **attributes)

    def _weight(self, graph: Graph, weight: Tensor) -> Value:
        return graph.weight(f"{self.role}.weight{self.suffix}", weight)

    def _bias(self, graph: Graph, bias: Tensor) -> Value:
        return graph.tensor(f"{self.role}.bias{self.suffix}", bias, graph.dtype)


def convolve(x: Value, layer: nn.Conv2d) -> Value:
    return Product.of(x.graph, layer).convolve(x, pads=[*layer.padding] * 2)
