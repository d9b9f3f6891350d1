"""Reads a graph whose files are links, as in a hub cache. OpenVINO refuses weights that a link leads elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tsubu_runtime.backends import libraries


def read_model(core: Any, files: Sequence[Path]) -> Any:
    """`files` are a graph and its weights."""
    graph, *weights = files
    if not weights or not any(file.is_symlink() for file in files):
        return core.read_model(graph)
    # OpenVINO is shown the weights as inputs, which then become constants that are read here.
    onnx, openvino = libraries.require("onnx", "cpu"), libraries.openvino()
    proto, by_name, places = onnx.load_model_from_string(graph.read_bytes()), {f.name: f for f in weights}, {}
    for index, tensor in reversed(list(enumerate(proto.graph.initializer))):
        if entries := {entry.key: entry.value for entry in tensor.external_data}:
            places[tensor.name] = by_name[entries["location"]], int(entries.get("offset", 0))
            proto.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del proto.graph.initializer[index]
    model = core.read_model(proto.SerializeToString())
    for parameter in model.get_parameters():
        if place := places.get(parameter.friendly_name):
            values = openvino.Tensor(parameter.element_type, parameter.shape)
            _read_into(values.data.view(np.uint8), *place)
            constant = openvino.op.Constant(values, shared_memory=True)
            constant.friendly_name = parameter.friendly_name
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _read_into(values: np.ndarray, path: Path, offset: int) -> None:
    with path.open("rb") as stream:
        stream.seek(offset)
        if stream.readinto(values.data) != values.nbytes:
            raise ValueError(f"a weight overruns {path}")
