"""Keeps track of where a trace's sequences and optionals are.

A container that the trace itself builds is *traced*: it is a list of values, which costs nothing. A container that is
fed, or that a Loop carries, has a length that no trace can know. The run keeps it *on the host*, as a list of arrays or
None, and a layer that reads it runs there, between two stages. A traced container moves to the host if such a layer
needs it, or if it is an output.
"""

from collections.abc import Iterable, Mapping

from lahar.graphs.ir.layers import RESERVED, UNKNOWN, Layer, OptionalType, SequenceType, TensorType, container_of
from lahar.graphs.ir.values import Value
from lahar.graphs.operators.sequences import Items

_SEQUENCE, _OPTIONAL = SequenceType(None, None), OptionalType(None, None)


class Containers:
    def __init__(self, inputs: Mapping[str, TensorType], values: dict[str, Value]) -> None:
        """`values` are the trace's tensors, among which the elements of a sequence get names when they need them."""
        self._inputs, self._values = inputs, values
        self.traced: dict[str, Items | None] = {}
        self.on_host = {name: name for name, declared in inputs.items() if container_of(declared)}
        """Maps the name of each container that is on the host to the stage's input that holds it."""

    def types(self, names: Iterable[str]) -> dict[str, TensorType]:
        """Returns the types of the named containers that are on the host."""
        return {name: self._inputs[self.on_host[name]] for name in names if name in self.on_host}

    def constructors(self, names: Iterable[str]) -> list[Layer]:
        """Returns a layer for each named container that is traced, which builds that container again from tensors."""
        layers = []
        for name in dict.fromkeys(name for name in names if name in self.traced):
            items = self.traced[name]
            elements = {f"{name}/#{RESERVED}{place}": x for place, x in enumerate(items.elements if items else ())}
            self._values.update(elements)
            layers.append(Layer(name, "SequenceConstruct" if items else "Optional", tuple(elements), (name,)))
        return layers

    def result_type(self, layer: Layer) -> TensorType:
        """Returns the type of the result of a layer that runs on the host."""
        sequence = any(isinstance(declared, SequenceType) for declared in self.types(layer.inputs).values())
        if layer.op in ("SequenceConstruct", "SequenceInsert", "SequenceErase"):
            return _SEQUENCE
        if layer.op in ("Optional", "OptionalGetElement") and sequence:
            return _SEQUENCE
        return _OPTIONAL if layer.op == "Optional" else UNKNOWN
