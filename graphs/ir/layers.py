"""Layers, and the directed acyclic graph that they form. It is immutable, checked, and free of any file format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.ir.storage.immutable import immutable
from lahar.graphs.ir.storage.mapped_file import file_of, in_memory

if TYPE_CHECKING:
    import networkx as nx  # Importing it takes a tenth of a second, which a process with a warm cache can save.

NEWEST_OPSET = 29

SMALLEST_MAPPED_WEIGHT = 4096
"""The fewest bytes of a constant that stays in its file. A smaller one may set a shape, so it is read at once."""

RESERVED = "<lahar>"
"""Marks the name of every value that tracing makes up. A model's names may not contain it, so the two never collide."""

INITIAL = ".initial"
"""The suffix of a constant that gives a state's first value. The rest of its name is that of the carried input."""


class TensorType(NamedTuple):
    """A declared type and shape. A free axis is a name or None, and the shape is None if even the rank is unknown."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


class SequenceType(TensorType):
    """The type of a list of tensors."""

    __slots__ = ()


class OptionalType(TensorType):
    """The type of a tensor that may be None."""

    __slots__ = ()


class OptionalSequenceType(SequenceType, OptionalType):  # type: ignore[misc]
    """The type of a list of tensors that may be None."""

    __slots__ = ()


UNKNOWN = TensorType(None, None)

CONTAINERS = {"sequence": SequenceType, "optional": OptionalType, "optional sequence": OptionalSequenceType}
"""The container types, by their names in an Input's attribute `container` and in a `.lahar` file."""


def container_of(declared: TensorType) -> str | None:
    return _CONTAINER_NAMES.get(type(declared))


_CONTAINER_NAMES: dict[type, str] = {kind: name for name, kind in CONTAINERS.items()}


def declared_type(entry: Mapping[str, Any]) -> TensorType:
    """Reads a type from the attributes of an Input layer."""
    kind = CONTAINERS[entry["container"]] if "container" in entry else TensorType
    return kind(entry["dtype"] and np.dtype(entry["dtype"]), declared_shape(entry["shape"]))


def type_attributes(declared: TensorType) -> dict[str, Any]:
    """Returns the attributes of an Input layer that declares this type."""
    entry = {"dtype": None if declared.dtype is None else declared.dtype.name, "shape": declared.shape}
    return entry | {"container": container} if (container := container_of(declared)) else entry


def declared_shape(shape: object) -> tuple[int | str | None, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple) or not all(size is None or isinstance(size, int | str) for size in shape):
        raise ValueError(f"a shape is a sequence of whole numbers, names and None, but this is {shape!r}")
    return tuple(None if isinstance(size, int) and size < 0 else size for size in shape)


@dataclass(frozen=True, eq=False)
class Layer:
    """An ONNX operator, or one of two sources: Input (with `dtype` and `shape`) and Constant (with `value`).

    A Constant's value is an array or a `Parameter`. An optional input or output that is left out has the empty name.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = NEWEST_OPSET

    def __post_init__(self) -> None:
        if self.is_a("Input") or self.is_a("Constant"):
            keys = {"value"} if self.is_a("Constant") else {"dtype", "shape"}
            optional = {"container"} if self.is_a("Input") and self.attributes.get("container") in CONTAINERS else set()
            if self.inputs or len(self.outputs) != 1 or self.attributes.keys() != keys | optional:
                raise GraphError(f"{self} must have no inputs, one output, and the attributes {sorted(keys)}")
            if self.is_a("Input"):
                declared_shape(self.attributes["shape"])
            elif not isinstance(self.attributes["value"], np.ndarray | Parameter):
                raise GraphError(f"the value of {self} must be an array")
        for name, x in self.attributes.items():
            if (
                isinstance(x, np.ndarray)
                and not (self.is_a("Constant") and x.nbytes >= SMALLEST_MAPPED_WEIGHT)
                and file_of(x)
            ):
                object.__setattr__(self, "attributes", {**self.attributes, name: immutable(in_memory(x))})

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: in_memory(x) if isinstance(x, np.ndarray) else x for name, x in self.attributes.items()}
        return vars(self) | {"attributes": attributes}

    def is_a(self, op: str) -> bool:
        return self.op == op and not self.domain

    @property
    def full_op(self) -> str:
        """The operator's name, after its domain if that is not ONNX's own."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.op})"

    @property
    def reads(self) -> tuple[str, ...]:
        """The names of the layer's inputs, and of the values that its subgraphs take from the enclosing graph."""
        names = tuple(filter(None, self.inputs)) if "" in self.inputs else self.inputs
        for body in self.attributes.values():
            if isinstance(body, LayerGraph):
                names += captures(body)
        return names


class LayerGraph:
    """The part of `lahar.Graph` that the compiler needs.

    Every public member of this class is public in `lahar.Graph` too, and must be supported for good. So the rest of
    Lahar reads the layers through the functions below it.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        outputs: Mapping[str, TensorType],
        metadata: Mapping[str, str] | None = None,
        *,
        nested: bool = False,
    ) -> None:
        """A `nested` graph is the body of a layer, and may read values that it does not compute."""
        layers = list(layers)
        self._outputs, self._metadata = dict(outputs), dict(metadata or {})
        if not all(isinstance(text, str) for entry in self._metadata.items() for text in entry):
            raise GraphError("the keys and values of metadata must be text")
        self._producers: dict[str, Layer] = {}
        for layer in layers:
            for name in filter(None, layer.outputs):
                if name in self._producers:
                    raise GraphError(f"{name!r} is computed by both {self._producers[name]} and {layer}")
                self._producers[name] = layer

        reads = [layer.reads for layer in layers]
        self._captures = tuple(dict.fromkeys(name for name in chain(outputs, *reads) if name not in self._producers))
        if self._captures and not nested:
            name = self._captures[0]
            reader = next((layer for layer in reversed(layers) if name in layer.reads), "the graph's outputs")
            raise GraphError(f"{name!r} is needed by {reader}, but is no input, constant or layer's result")
        self._layers = self._sorted(layers, reads)

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return MappingProxyType(self._outputs)

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._metadata)

    @cached_property
    def _inputs(self) -> dict[str, TensorType]:
        return {x.outputs[0]: declared_type(x.attributes) for x in self._layers if x.is_a("Input")}

    def _edges(self, layers: Iterable[Layer]) -> nx.DiGraph[str]:
        import networkx as nx

        dag: nx.DiGraph[str] = nx.DiGraph()
        for layer in layers:
            dag.add_node(layer.name)
            dag.add_edges_from((self._producers[n].name, layer.name) for n in layer.reads if n in self._producers)
        return dag

    def _sorted(self, layers: list[Layer], reads: list[tuple[str, ...]]) -> tuple[Layer, ...]:
        places = {layer.name: place for place, layer in enumerate(layers)}
        if len(places) < len(layers):
            twice = next(layer for place, layer in enumerate(layers) if places[layer.name] != place)
            raise GraphError(f"two layers are named {twice.name!r}")
        made = {name: places[layer.name] for name, layer in self._producers.items()}
        if all(made.get(name, -1) < place for place, names in enumerate(reads) for name in names):
            return tuple(layers)
        import networkx as nx

        dag = self._edges(layers)
        try:
            return tuple(layers[places[name]] for name in nx.lexicographical_topological_sort(dag, places.__getitem__))
        except nx.NetworkXUnfeasible:
            cycle = [edge[0] for edge in nx.find_cycle(dag)]
            raise GraphError(f"the layers form a cycle: {' -> '.join(map(repr, [*cycle, cycle[0]]))}") from None


def layers_of(graph: LayerGraph) -> tuple[Layer, ...]:
    """Returns all the layers, each after those that it reads."""
    return graph._layers


def needed_layers(graph: LayerGraph, names: Iterable[str] | None = None) -> list[Layer]:
    """Returns the layers that some values come from, in order. By default the values are the graph's outputs."""
    wanted, needed = set(graph.outputs if names is None else names), []
    for layer in reversed(graph._layers):
        if not wanted.isdisjoint(layer.outputs):
            needed.append(layer)
            wanted.update(layer.reads)
    return needed[::-1]


def computes(graph: LayerGraph, name: str) -> bool:
    return name in graph._producers


def constant_named(graph: LayerGraph, name: str) -> Array | None:
    layer = graph._producers.get(name)
    return layer.attributes["value"] if layer and layer.is_a("Constant") else None


def captures(graph: LayerGraph) -> tuple[str, ...]:
    """Returns the names of the values that a subgraph reads from the graph around it."""
    return graph._captures


def edges(graph: LayerGraph) -> nx.DiGraph[str]:
    """Returns a networkx graph of the layers' names, with an edge from each layer to its readers."""
    return graph._edges(graph._layers)


def nested_layers(graph: LayerGraph) -> Iterator[Layer]:
    """Yields the graph's layers, and those of its subgraphs at any depth."""
    for layer in graph._layers:
        yield layer
        for body in layer.attributes.values():
            if isinstance(body, LayerGraph):
                yield from nested_layers(body)


def first_kernel(graph: LayerGraph) -> Layer | None:
    """Returns a layer that holds a user's SPIR-V, if there is one."""
    return next((layer for layer in nested_layers(graph) if layer.full_op == "lahar.Kernel"), None)
