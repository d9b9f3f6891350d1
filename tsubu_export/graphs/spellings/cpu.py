"""For OpenVINO, and for ONNX Runtime on the processor."""

from dataclasses import replace

import torch
from torch import nn

from tsubu_export.graphs.builder import Value
from tsubu_export.graphs.products import Product
from tsubu_export.graphs.spellings.standard import Standard


class Cpu(Standard):
    def modulation(self, vectors: Value, blocks: int) -> list[Value]:
        return vectors.split([1] * (9 * blocks), axis=1)

    def group_norm(self, x: Value, layer: nn.GroupNorm) -> Value:
        """As plain reductions. Every tensor stays [B, C, H, W], so each keeps the layout of the convolutions."""
        x, graph, size = x.float(), x.graph, layer.num_channels // layer.num_groups
        blocks = torch.block_diag(*[torch.full((size, size), 1 / size)] * layer.num_groups)
        average = graph.tensor(f"{graph.role(layer)}.group_average", blocks[..., None, None])

        def group_mean(rows: Value) -> Value:
            # Rows first: one running sum over a whole flat picture would lose several digits.
            return rows.op("ReduceMean", [2]).op("Conv", average)  # [B, C, 1, 1]

        lengths = x.op("ReduceL2", [3])  # [B, C, H, 1]
        mean, square = group_mean(x.op("ReduceMean", [3])), group_mean(lengths * lengths / x.size(3).float())
        spread = ((square - mean * mean).op("Relu") + layer.eps).op("Sqrt")
        weight, bias = self._by_channel(x, layer)
        scale = spread.op("Reciprocal") * weight
        return x * scale + (mean * scale * -1 + bias)

    def upsample(self, x: Value, layer: nn.Conv2d) -> Value:
        product = replace(Product.of(x.graph, layer), weight=self._transposed_kernel(layer), suffix=".transposed")
        return product.convolve(x, "ConvTranspose", strides=[2, 2], pads=[1] * 4)
