"""Writes ONNX graphs with tensor expressions.

Nothing is traced, so no axis can be frozen by accident, every cast is where it was written,
and a full-size stage is ready in seconds.

A weight is named by its role, which is its parameter's name in PyTorch, with a suffix if it is cut or derived. The
product with it is named `<operator>/<layer's role>`. Every node's name starts with a capital, which is how the OpenVINO
back end tells them from the outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from tsubu_export.graphs.dialect import Dialect
from tsubu_runtime.bundle.contract import Port, Stage

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
_TYPES = {"fp32": FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
type Shape = Sequence[int | str]


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    raw: ir.Value
    dtype: ir.DataType

    def op(self, kind: str, *others: Any, **attributes: Any) -> Value:
        return self.graph.op(kind, self, *others, **attributes)

    def _arithmetic(self, kind: str, other: Any) -> Value:
        return self.op(kind, other if isinstance(other, Value) else self.graph.constant(other, self.dtype))

    def __add__(self, other: Any) -> Value:
        return self._arithmetic("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self._arithmetic("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self._arithmetic("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self._arithmetic("Div", other)

    def __matmul__(self, other: Any) -> Value:
        return self._arithmetic("MatMul", other)

    def to(self, dtype: ir.DataType) -> Value:
        return self if dtype == self.dtype else self.op("Cast", to=int(dtype), dtype=dtype)

    def float(self) -> Value:
        return self.to(FLOAT)

    def autocast(self) -> Value:
        """At the precision of the graph's matrix products."""
        return self.to(self.graph.dtype)

    def silu(self) -> Value:
        return self * self.op("Sigmoid")

    def reshape(self, *shape: int) -> Value:
        """0 keeps the size of that axis."""
        return self.op("Reshape", shape)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes)

    def take(self, indices: Value | int, axis: int = 0) -> Value:
        return self.op("Gather", indices, axis=axis)

    def split(self, sizes: Sequence[int], axis: int = -1) -> list[Value]:
        return self.graph.ops("Split", len(sizes), self, sizes, axis=axis)

    def slice(self, axis: int, start: int, end: int = 1 << 30) -> Value:
        return self.op("Slice", [start], [end], [axis])

    def size(self, axis: int) -> Value:
        """A vector of one element."""
        return self.op("Shape", start=axis, end=axis + 1, dtype=INT64)


def _port(shape: Shape, dtype: ir.DataType, **details: Any) -> Port:
    return Port(axes=tuple(shape), dtype="int32" if dtype == INT32 else "float32", **details)


class Graph:
    def __init__(self, name: str, dialect: Dialect, model: nn.Module | None = None) -> None:
        """`model` is where its weights come from."""
        self.dialect = dialect
        self.dtype = _TYPES[dialect.precision]
        self._graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": dialect.opset})
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self.split: str | None = None
        self._literals: dict[tuple[Any, ...], Value] = {}
        self._made: dict[Hashable, Any] = {}
        parts = [*model.named_modules(), *model.named_parameters()] if model else []
        self._roles = {id(part): role for role, part in parts}

    @property
    def contract(self) -> Stage:
        """What the manifest declares for it."""
        return Stage(inputs=self._inputs, outputs=self._outputs, split=self.split)

    def input(self, name: str, shape: Shape, dtype: ir.DataType = FLOAT, **details: Any) -> Value:
        """`details` are a `Port`'s: what it `indexes`, and its `default`."""
        self._inputs[name] = _port(shape, dtype, **details)
        raw = ir.Value(name=name, shape=ir.Shape(shape), type=ir.TensorType(dtype))
        self._graph.inputs.append(raw)
        return Value(self, raw, dtype)

    def output(self, name: str, shape: Shape, value: Value, dtype: ir.DataType = FLOAT) -> None:
        self._outputs[name] = _port(shape, dtype)
        raw = value.to(dtype).raw
        raw.name, raw.shape, raw.type = name, ir.Shape(shape), ir.TensorType(dtype)
        self._graph.outputs.append(raw)

    def role(self, part: nn.Module | Tensor) -> str:
        """Of a layer or a parameter of the model."""
        return self._roles[id(part)]

    def once[Made](self, key: Hashable, make: Callable[[], Made]) -> Made:
        """For nodes that several layers share."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, numbers: float | Sequence[float], dtype: ir.DataType) -> Value:
        """A literal, such as an epsilon or a shape. Equal ones are stored once."""
        if isinstance(numbers, Tensor):
            raise TypeError("a tensor needs a name; use `tensor`, `parameter` or `weight`")
        array = np.asarray(numbers).astype(dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._literals:
            self._literals[key] = self._initializer(f"literal_{len(self._literals)}", array, dtype)
        return self._literals[key]

    def tensor(self, name: str, data: Tensor, dtype: ir.DataType = FLOAT) -> Value:
        return self._initializer(name, data.detach().float().contiguous().numpy().astype(dtype.numpy()), dtype)

    def parameter(self, parameter: Tensor) -> Value:
        """One of the model's own, in FP32."""
        return self.tensor(self.role(parameter), parameter)

    def weight(self, name: str, data: Tensor) -> Value:
        """A matrix or kernel. The releases hold BF16, which an FP32 graph stores as it is and widens on load."""
        if self.dtype == FLOAT and torch.equal(data.bfloat16().to(data.dtype), data):
            return self.tensor(name, data, ir.DataType.BFLOAT16).float()
        return self.tensor(name, data, self.dtype)

    def _initializer(self, name: str, array: np.ndarray, dtype: ir.DataType) -> Value:
        tensor = ir.Tensor(array, dtype=dtype, name=name)
        raw = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(dtype), const_value=tensor)
        self._graph.register_initializer(raw)
        return Value(self, raw, dtype)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(
        self,
        kind: str,
        count: int,
        *inputs: Any,
        dtype: ir.DataType | None = None,
        role: str = "",
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        """Plain integers and lists become INT64 constants. The results have the first input's type by default."""
        values = [item if isinstance(item, Value) else self.constant(item, INT64) for item in inputs]
        name = f"{kind}/{role}" if role else f"{kind}_{len(self._graph)}"
        node = ir.node(kind, [value.raw for value in values], attributes, domain=domain, num_outputs=count, name=name)
        self._graph.opset_imports.setdefault(domain, 1)
        for index, raw in enumerate(node.outputs):
            raw.name = f"{name}.{index}"
        self._graph.append(node)
        return [Value(self, raw, dtype or values[0].dtype) for raw in node.outputs]

    def concat(self, values: Sequence[Any], axis: int) -> Value:
        return self.op("Concat", *values, axis=axis)

    def model(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=self.dialect.ir_version, producer_name="tsubu")

    def save(self, path: Path) -> None:
        ir.save(self.model(), path)
