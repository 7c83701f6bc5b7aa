"""Where a size or a branch depends on computed data, a graph runs in stages.

Tracing stops before the layer that needs the data. The stage so far runs and leaves its tensors on the device, the few
deciding numbers are read back, and tracing takes up that layer again with them in hand.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lahar.graphs.graph import Graph, Layer, TensorType
from lahar.graphs.primitives import SizeData
from lahar.graphs.sizes import Shape
from lahar.graphs.values import Value


@dataclass(frozen=True, eq=False)
class Stage:
    """Layers yet to run, and what they start from."""

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    inputs: dict[str, TensorType]
    measures: dict[str, Shape] = field(default_factory=dict)
    """Inputs whose elements are sizes, with their shapes. In `inputs` the elements stand in the shape's place."""
    constants: dict[str, Value] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph) -> Stage:
        layers = tuple(layer for layer in graph._needed(graph.outputs) if not layer.is_a("Input"))
        return cls(layers, tuple(graph.outputs), dict(graph.inputs))

    @classmethod
    def continuing(cls, layers: Iterable[Layer], outputs: Iterable[str], values: Mapping[str, Value]) -> Stage:
        """A stage that starts from values of an earlier trace. Only their fixed sizes carry over."""
        stage = cls(tuple(layers), tuple(outputs), {})
        for name, value in values.items():
            sizes = value.shape
            if value.folded:
                stage.constants[name] = value
                continue
            if isinstance(value.primitive, SizeData):
                stage.measures[name], sizes = value.shape, value.primitive.elements
            stage.inputs[name] = TensorType(value.dtype, tuple(n if isinstance(n, int) else None for n in sizes))
        return stage


@dataclass(frozen=True, eq=False)
class Cut:
    """How a run goes on after a stage whose trace stopped early. That trace's outputs are the tensors to carry."""

    rest: Stage
    passed: dict[str, str]
    """Values that are the stage's own inputs, with the names that they had."""
    measured: dict[str, Value]
    """Values that follow from sizes alone."""
    read_back: frozenset[str]
    """The outputs that the host needs."""
    layer: Layer | None = None
    """A layer that the run itself carries out first: a Loop, or one for the host."""
    constants: dict[str, Value] = field(default_factory=dict)
    """That layer's constant inputs."""
    body: Stage | None = None
