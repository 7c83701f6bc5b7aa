"""Reads ONNX into a graph. It is imported late, since importing onnx takes time that a `.lahar` file can save."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from lahar.graphs.errors import FormatError, GraphError, UnsupportedError
from lahar.graphs.graph import Graph, Layer, TensorType, frozen
from lahar.graphs.primitives import Array

LARGEST_SPARSE = 1 << 31
"""The most elements that a model's sparse tensors may have in all, once they are dense."""

MOST_LAYERS = 1_000_000
"""Local functions that call one another can stand for far more layers than the file has."""

DEEPEST_CALL = 32

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def read_onnx(source: bytes | onnx.ModelProto, locate: Callable[[str], Path] | None) -> Graph:
    """`locate` finds a file of external data from its relative path."""
    try:
        model = onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source
    except DecodeError:
        raise FormatError("it is cut short, damaged, or neither an ONNX nor a .lahar file") from None
    if not model.HasField("graph") or not model.opset_import:
        raise FormatError("it has no graph or no opset, so it is cut short or not an ONNX model")
    try:
        if model.functions:
            _check_expansion(model)
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        reader = _Reader({_domain(opset.domain): opset.version for opset in model.opset_import}, locate)
        return reader.graph(model.graph, {entry.key: entry.value for entry in model.metadata_props}, nested=False)
    except (ValueError, TypeError, KeyError, IndexError, RuntimeError, onnx.checker.ValidationError) as error:
        raise FormatError(f"it is damaged: {error}") from error


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _check_expansion(model: onnx.ModelProto) -> None:
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    known: dict[tuple[str, str, str], int] = {}

    def size(nodes: Any, depth: int) -> int:
        if depth > DEEPEST_CALL:
            raise FormatError(f"its functions and subgraphs nest more than {DEEPEST_CALL} deep")
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in bodies and key not in known:
                known[key] = size(bodies[key], depth + 1)
            total += known.get(key, 1) + sum(size(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
        return total

    if size(model.graph.node, 0) > MOST_LAYERS:
        raise FormatError(f"its functions expand to more than {MOST_LAYERS:,} layers")


class _Reader:
    def __init__(self, opsets: dict[str, int], locate: Callable[[str], Path] | None) -> None:
        self._opsets, self._locate, self._sparse_elements = opsets, locate, 0

    def graph(self, proto: onnx.GraphProto, metadata: dict[str, str], *, nested: bool) -> Graph:
        weights = {tensor.name: self._tensor(tensor) for tensor in proto.initializer}
        weights |= {sparse.values.name: self._sparse(sparse) for sparse in proto.sparse_initializer}
        layers = []
        for entry in proto.input:
            if entry.name not in weights:
                dtype, shape = _tensor_type(entry)
                if dtype is None and not nested:
                    raise UnsupportedError(f"input {entry.name!r} is not a tensor")
                attributes = {"dtype": None if dtype is None else dtype.name, "shape": shape}
                layers.append(Layer(entry.name, "Input", (), (entry.name,), attributes))
        layers += [Layer(name, "Constant", (), (name,), {"value": array}) for name, array in weights.items()]

        taken = {layer.name for layer in layers}
        numbers = count(2)
        for node in proto.node:
            name = base = node.name or next(filter(None, node.output), node.op_type)
            while name in taken:
                name = f"{base}_{next(numbers)}"
            taken.add(name)
            layers.append(self._layer(name, node))
        outputs: dict[str, TensorType] = {}
        for entry in proto.output:
            name = entry.name
            if name in outputs and nested:  # A subgraph's outputs count by position.
                name = f"{name}/again{next(numbers)}"
                layers.append(Layer(name, "Identity", (entry.name,), (name,)))
            outputs[name] = _tensor_type(entry)
        return Graph(layers, outputs, metadata, nested=nested)

    def _layer(self, name: str, node: onnx.NodeProto) -> Layer:
        domain = _domain(node.domain)
        attributes = {entry.name: self._attribute(onnx.helper.get_attribute_value(entry)) for entry in node.attribute}
        if (domain, node.op_type) == ("", "Constant"):
            if len(attributes) != 1:
                raise GraphError(f"layer {name!r} (Constant) must have exactly one value")
            ((kind, value),) = attributes.items()
            attributes = {"value": frozen(np.asarray(value, _CONSTANT_TYPES.get(kind)))}
        return Layer(
            name, node.op_type, tuple(node.input), tuple(node.output), attributes, domain, self._opsets.get(domain, 1)
        )

    def _attribute(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self._attribute, value))
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto():
                return self._tensor(value)
            case onnx.SparseTensorProto():
                return self._sparse(value)
            case onnx.GraphProto():
                return self.graph(value, {}, nested=True)
            case onnx.TypeProto():
                return str(value)
        return value

    def _tensor(self, proto: onnx.TensorProto) -> Array:
        if min(proto.dims, default=0) < 0:
            raise FormatError(f"tensor {proto.name!r} declares the shape {tuple(proto.dims)}")
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            proto = onnx.TensorProto(
                name=proto.name, dims=proto.dims, data_type=proto.data_type, raw_data=self._external(proto)
            )
        try:
            array = onnx.numpy_helper.to_array(proto)
        except ValueError:
            raise FormatError(f"tensor {proto.name!r} lacks the data for its shape {tuple(proto.dims)}") from None
        array.flags.writeable = False
        return array

    def _external(self, proto: onnx.TensorProto) -> bytes:
        where = {entry.key: entry.value for entry in proto.external_data}
        location = where.get("location", "")
        if self._locate is None:
            raise FormatError(f"tensor {proto.name!r} lies in the file {location!r}, so load the model by its path")
        path = PureWindowsPath(location)  # It understands both kinds of separator.
        if not path.parts or path.anchor or ".." in path.parts:
            raise FormatError(f"tensor {proto.name!r} names {location!r}, which is outside the model's folder")
        needed = math.prod(proto.dims) * onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
        offset, length = int(where.get("offset", 0)), int(where.get("length", 0)) or needed
        file = self._locate(path.as_posix())
        if not 0 <= offset <= offset + length <= file.stat().st_size:
            raise FormatError(f"{location!r} is too short for tensor {proto.name!r}: it is cut short or not the data")
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(min(length, needed))

    def _sparse(self, proto: onnx.SparseTensorProto) -> Array:
        self._sparse_elements += math.prod(proto.dims)
        if self._sparse_elements > LARGEST_SPARSE:
            raise FormatError(f"its sparse tensors declare more than {LARGEST_SPARSE:,} elements")
        values, indices = self._tensor(proto.values), self._tensor(proto.indices)
        array = np.zeros(proto.dims, values.dtype)
        array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape), values)
        array.flags.writeable = False
        return array


def _tensor_type(entry: onnx.ValueInfoProto) -> TensorType:
    tensor = entry.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return TensorType(dtype, tuple(_sizes(tensor.shape)) if tensor.HasField("shape") else None)


def _sizes(shape: onnx.TensorShapeProto) -> Iterator[int | str | None]:
    for size in shape.dim:
        yield size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
