"""Where a trace's sequences and optionals are.

One that the trace itself builds is *traced*: a list of values, which costs nothing. One that is fed, or that a Loop
carries, has a length that no trace can know. The run keeps that *on the host*, as a list of arrays or None, and a layer
that reads it is carried out there, between two stages. A traced one moves to the host if such a layer needs it, or if
it is an output.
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
        """For each, the input of the stage that it is."""

    def types(self, names: Iterable[str]) -> dict[str, TensorType]:
        """Of those that are on the host."""
        return {name: self._inputs[self.on_host[name]] for name in names if name in self.on_host}

    def constructors(self, names: Iterable[str]) -> list[Layer]:
        """For each of those that are traced, a layer that makes it again from tensors."""
        layers = []
        for name in dict.fromkeys(name for name in names if name in self.traced):
            items = self.traced[name]
            elements = {f"{name}/#{RESERVED}{place}": x for place, x in enumerate(items.elements if items else ())}
            self._values.update(elements)
            layers.append(Layer(name, "SequenceConstruct" if items else "Optional", tuple(elements), (name,)))
        return layers

    def result_type(self, layer: Layer) -> TensorType:
        """What a layer that is carried out on the host gives."""
        sequence = any(isinstance(declared, SequenceType) for declared in self.types(layer.inputs).values())
        if layer.op in ("SequenceConstruct", "SequenceInsert", "SequenceErase"):
            return _SEQUENCE
        if layer.op in ("Optional", "OptionalGetElement") and sequence:
            return _SEQUENCE
        return _OPTIONAL if layer.op == "Optional" else UNKNOWN
