"""Saves a stage's graph so that all its spellings with the same matrices share one file of weights."""

from pathlib import Path, PurePosixPath

import onnx_ir as ir
import xxhash

from tsubu_export.bundling.names import stored_name

_SMALLEST = 1024  # bytes
_ALIGNMENT = 64


def save_with_weights(model: ir.Model, path: Path) -> None:
    """The matrices go to `<name>.data`, each once and in an order that depends on nothing but their contents.

    Vectors stay in the graph: a bias has the type of its sum, which differs between precisions.
    """
    equal: dict[str, list[tuple[ir.Value, ir.TensorProtocol]]] = {}
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is not None and _is_matrix(tensor):
            equal.setdefault(xxhash.xxh3_128_hexdigest(tensor.tobytes()), []).append((value, tensor))
    if equal:
        data, offsets = path.with_name(f"{path.name}.data"), {}
        with data.open("wb") as stream:
            for digest, ((_, tensor), *_) in sorted(equal.items()):
                offsets[digest] = stream.tell() + stream.write(bytes(-stream.tell() % _ALIGNMENT))
                stream.write(tensor.tobytes())
        location = PurePosixPath(stored_name(data)).name
        for digest, offset in offsets.items():
            for value, tensor in equal[digest]:
                shape, name = ir.Shape(tensor.shape.numpy()), str(value.name)
                value.const_value = ir.ExternalTensor(
                    location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name
                )
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    # ONNX Runtime infers shapes before it reads the weights, so sizes and indexes have to stay in the graph.
    long_axes = sum(size != 1 for size in tensor.shape)
    return long_axes > 1 and tensor.nbytes >= _SMALLEST and tensor.dtype != ir.DataType.INT64
