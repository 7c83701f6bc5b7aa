"""Reads ONNX into a graph. It is imported late, since importing onnx takes time that a `.lahar` file can save."""

import math
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from lahar.graphs.errors import FormatError, GraphError, UnsupportedError
from lahar.graphs.formats.external_data import ExternalData
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.formats.onnx_functions import Functions, Scope, callee, domain_of, local_functions, opsets_of
from lahar.graphs.formats.onnx_opsets import known_opset
from lahar.graphs.formats.onnx_parsing import text
from lahar.graphs.ir.dtypes import BFLOAT16, PLAIN_DTYPES, Array, DType
from lahar.graphs.ir.layers import CONTAINERS, Layer, TensorType, type_attributes
from lahar.graphs.ir.storage.immutable import frozen, immutable
from lahar.graphs.ir.storage.mapped_file import bytes_of, in_memory
from lahar.graphs.model.graph import Graph

LARGEST_SPARSE = 1 << 31
"""The most elements that a model's sparse tensors may have in all, once they are dense."""

DEEPEST = 64
"""How far subgraphs may nest. In a file, protobuf itself stops at about 30."""

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def read_onnx(
    model: onnx.ModelProto, raw: dict[int, memoryview], external: ExternalData, replaced: Container[str]
) -> ModelFile:
    """`raw` has initializers' data by their places. The graph's weights are views of it, so it must never change.

    The operators in `replaced` are the user's, so local functions of those names are not inlined.
    """
    if not model.HasField("graph") or not model.opset_import:
        raise FormatError("it has no graph or no opset, so it is cut short or not an ONNX model")
    metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    try:
        reader = _Reader(local_functions(model, replaced), raw, external, replaced)
        graph = reader.graph(model.graph, Scope(opsets_of(model)), metadata, nested=False)
    except (ValueError, TypeError, KeyError, IndexError, RuntimeError, onnx.checker.ValidationError) as error:
        raise FormatError(f"it is damaged: {error}") from error
    inputs = model.graph.input
    return ModelFile(
        graph,
        tuple(text(entry.name) for entry in model.graph.output),
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        domain=text(model.domain),
        description=text(model.doc_string),
        graph_description=text(model.graph.doc_string),
        version=model.model_version,
        # Before IR version 4, every initializer had to be listed as an input.
        overridable={
            text(x.name): _tensor_type(x) for x in inputs if text(x.name) not in graph.inputs and model.ir_version > 3
        },
        denotations={
            (text(x.name), axis): text(size.denotation).lower()
            for x in inputs
            for axis, size in enumerate(x.type.tensor_type.shape.dim)
            if size.denotation
        },
    )


class _Reader:
    def __init__(
        self, functions: Functions, raw: dict[int, memoryview], external: ExternalData, replaced: Container[str]
    ) -> None:
        self._functions, self._calls, self._raw, self._replaced = functions, count(1), raw, replaced
        self._external, self._sparse_elements, self._depth = external, 0, 0

    def graph(self, proto: onnx.GraphProto, scope: Scope, metadata: dict[str, str], *, nested: bool) -> Graph:
        if (depth := self._depth) > DEEPEST:
            raise FormatError(f"its subgraphs nest more than {DEEPEST} deep")
        self._depth += 1
        layers = list(self._sources(proto, scope, nested))
        taken, numbers = {layer.name for layer in layers}, count(2)
        for layer in self._layers(proto.node, scope):
            name = layer.name
            while name in taken:
                name = f"{layer.name}_{next(numbers)}"
            taken.add(name)
            layers.append(layer if name == layer.name else replace(layer, name=name))
        outputs: dict[str, TensorType] = {}
        for entry in proto.output:
            name = scope.name(entry.name)
            if name in outputs and nested:  # A subgraph's outputs count by position.
                name = f"{name}/again{next(numbers)}"
                layers.append(Layer(name, "Identity", (scope.name(entry.name),), (name,)))
            outputs[name] = _tensor_type(entry)
        self._depth = depth
        return Graph(layers, outputs, metadata, nested=nested)

    def _sources(self, proto: onnx.GraphProto, scope: Scope, nested: bool) -> Iterator[Layer]:
        """The graph's inputs and initializers."""
        raw = {} if nested else self._raw
        weights = {scope.name(x.name): self._tensor(x, raw.get(place)) for place, x in enumerate(proto.initializer)}
        weights |= {scope.name(sparse.values.name): self._sparse(sparse) for sparse in proto.sparse_initializer}
        for entry in proto.input:
            if (name := scope.name(entry.name)) not in weights:
                if (declared := _tensor_type(entry)).dtype is None and not nested:
                    raise UnsupportedError(
                        f"input {name!r} is no tensor, nor a sequence or an optional of tensors. "
                        "Maps and sparse tensors are outside Lahar's job."
                    )
                yield Layer(name, "Input", (), (name,), type_attributes(declared))
        yield from (Layer(name, "Constant", (), (name,), {"value": array}) for name, array in weights.items())

    def _layers(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> Iterator[Layer]:
        for node in nodes:
            if callee(node) in self._functions:
                yield from self._inlined(node, scope)
            else:
                yield self._layer(node, scope)

    def _inlined(self, node: onnx.NodeProto, caller: Scope) -> Iterator[Layer]:
        function = self._functions[callee(node)]
        scope = caller.call(node, function, next(self._calls))
        attributes = self._attributes(function.attribute_proto, scope) | self._attributes(node.attribute, caller)
        yield from self._layers(function.node, replace(scope, attributes=attributes))
        for formal, actual in zip(function.output, map(caller.name, node.output), strict=False):
            if actual and scope.name(formal) != actual:  # It returns one of its inputs, or one value twice.
                yield Layer(actual, "Identity", (scope.name(formal),), (actual,))

    def _layer(self, node: onnx.NodeProto, scope: Scope) -> Layer:
        op, domain, attributes = text(node.op_type), domain_of(node.domain), self._attributes(node.attribute, scope)
        inputs, outputs = tuple(map(scope.name, node.input)), tuple(map(scope.name, node.output))
        name = scope.prefix + text(node.name) if node.name else next(filter(None, outputs), op)
        if (domain, op) == ("", "Constant"):
            if len(attributes) != 1:
                raise GraphError(f"layer {name!r} (Constant) must have exactly one value")
            ((kind, value),) = attributes.items()
            attributes = {"value": frozen(np.asarray(value, _CONSTANT_TYPES.get(kind)))}
        opset = scope.opsets.get(domain, 1)
        if f"{domain}.{op}".removeprefix(".") not in self._replaced:
            opset = known_opset(domain, op, opset)
        return Layer(name, op, inputs, outputs, attributes, domain, opset)

    def _attributes(self, entries: Iterable[onnx.AttributeProto], scope: Scope) -> dict[str, Any]:
        """One that refers to a function's attribute is left out if that was not given and has no default."""
        attributes = {}
        for entry in entries:
            if not entry.ref_attr_name:
                attributes[text(entry.name)] = self._attribute(onnx.helper.get_attribute_value(entry), scope)
            elif text(entry.ref_attr_name) in scope.attributes:
                attributes[text(entry.name)] = scope.attributes[text(entry.ref_attr_name)]
        return attributes

    def _attribute(self, value: Any, scope: Scope) -> Any:
        match value:
            case list():
                return tuple(self._attribute(item, scope) for item in value)
            case bytes():
                return text(value)
            case onnx.TensorProto():
                return self._tensor(value)
            case onnx.SparseTensorProto():
                return self._sparse(value)
            case onnx.GraphProto():
                return self.graph(value, scope.inside(value), {}, nested=True)
            case onnx.TypeProto():
                return str(value)
        return value

    def _tensor(self, proto: onnx.TensorProto, raw: memoryview | None = None) -> Array:
        if min(proto.dims, default=0) < 0:
            raise FormatError(f"tensor {proto.name!r} declares the shape {tuple(proto.dims)}")
        dtype = _dtype(proto.data_type)
        try:
            raw = self._mapped(proto, dtype) if proto.data_location == onnx.TensorProto.EXTERNAL else raw
            array = onnx.numpy_helper.to_array(proto) if raw is None else _viewed(proto, dtype, raw)
        except ValueError:
            raise FormatError(f"tensor {proto.name!r} lacks the data for its shape {tuple(proto.dims)}") from None
        return immutable(array)

    def _mapped(self, proto: onnx.TensorProto, dtype: DType) -> memoryview:
        where = {entry.key: os.fsdecode(entry.value) for entry in proto.external_data}
        needed = math.prod(proto.dims) * dtype.itemsize
        offset, length = int(where.get("offset", 0)), int(where.get("length", 0)) or needed
        return self._external.view(proto.name, where.get("location", ""), offset, length)[:needed]

    def _sparse(self, proto: onnx.SparseTensorProto) -> Array:
        self._sparse_elements += math.prod(proto.dims)
        if self._sparse_elements > LARGEST_SPARSE:
            raise FormatError(f"its sparse tensors declare more than {LARGEST_SPARSE:,} elements")
        values, indices = in_memory(self._tensor(proto.values)), in_memory(self._tensor(proto.indices))
        array = np.zeros(proto.dims, values.dtype)
        array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape), values)
        return immutable(array)


def _viewed(proto: onnx.TensorProto, dtype: DType, data: memoryview) -> Array:
    """A view of a tensor's raw data. Types of under 8 bits are packed, so onnx decodes those."""
    if dtype.name in PLAIN_DTYPES or dtype == BFLOAT16 or dtype.name.startswith("float8"):
        return np.frombuffer(data, dtype).reshape(proto.dims)
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=bytes_of(data))
    )


def _dtype(number: int) -> DType:
    if number not in onnx.helper.get_all_tensor_dtypes():
        raise FormatError(f"it has the element type {number}, so it is damaged or newer than onnx {onnx.__version__}")
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def _tensor_type(entry: onnx.ValueInfoProto) -> TensorType:
    inner, containers = entry.type, []
    for container in ("optional", "sequence"):
        if inner.HasField(f"{container}_type"):
            inner = getattr(inner, f"{container}_type").elem_type
            containers.append(container)
    tensor, kind = inner.tensor_type, CONTAINERS.get(" ".join(containers), TensorType)
    dtype = _dtype(tensor.elem_type) if tensor.elem_type else None
    return kind(dtype, tuple(_sizes(tensor.shape)) if tensor.HasField("shape") else None)


def _sizes(shape: onnx.TensorShapeProto) -> Iterator[int | str | None]:
    for size in shape.dim:
        yield size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else text(size.dim_param) or None
