"""Where a size or a branch depends on computed data, a graph runs in stages.

Tracing stops before the layer that needs the data. The stage so far runs and leaves its tensors on the device, the few
deciding numbers are read back, and tracing takes up that layer again with them in hand.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.layers import RESERVED, Layer, LayerGraph, TensorType, container_of, needed_layers
from lahar.graphs.ir.primitives import SizeData
from lahar.graphs.ir.sizes import Shape, Size
from lahar.graphs.ir.values import Value
from lahar.graphs.tracing.carry import Carry, GroupInputs

TRIPS, FAULT, NEXT = f"#trips{RESERVED}", f"#fault{RESERVED}", f"next/{RESERVED}"
"""A stage with an input `FAULT` runs many times before anyone looks at its checks, so it notes there which failed."""

COUNT = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Stage:
    """Layers yet to run, and what they start from."""

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    inputs: dict[str, TensorType]
    size_inputs: dict[str, Shape] = field(default_factory=dict)
    """Integer inputs that are traced as symbolic sizes, with their real shapes. `inputs` lists the elements as axes."""
    constants: dict[str, Value] = field(default_factory=dict)
    read_back: frozenset[str] = frozenset()
    """The inputs that were read back because its first layer asked for their contents."""
    carry: Carry = ()
    """The part of its state that is in pools. Those tensors are not among its `inputs`."""
    placeholders: dict[str, str] = field(default_factory=dict)
    """The values that are read from pools, each with the `input` or the `appended` of its carried tensor."""
    stacked: bool = False
    """Whether it serves several runs at once, with a first axis for them on all its inputs but the size inputs."""

    @cached_property
    def tensors(self) -> dict[str, TensorType]:
        """Its inputs, but for the sequences and optionals, which stay on the host."""
        return {name: declared for name, declared in self.inputs.items() if not container_of(declared)}

    @cached_property
    def untyped(self) -> list[str]:
        """The tensors whose type is known only once they are there, such as a Loop's results."""
        return [name for name, declared in self.tensors.items() if declared.dtype is None]

    @cached_property
    def as_stacked(self) -> Stage:
        return replace(self, stacked=True)

    @property
    def key(self) -> Hashable:
        """Equal for stages that do the same, as the rest of a graph does whichever branch an If has taken."""
        constants = tuple((name, value.recipe) for name, value in self.constants.items())
        return (
            self.layers,
            self.outputs,
            tuple((name, container_of(declared), declared) for name, declared in self.inputs.items()),
            tuple(self.size_inputs.items()),
            constants,
            self.read_back,
            self.carry,
            tuple(self.placeholders.items()),
            self.stacked,
        )

    @classmethod
    def of(cls, graph: LayerGraph) -> Stage:
        layers = tuple(layer for layer in needed_layers(graph) if not layer.is_a("Input"))
        return cls(layers, tuple(graph.outputs), dict(graph.inputs))

    @classmethod
    def continuing(cls, layers: Iterable[Layer], outputs: Iterable[str], values: Mapping[str, Value]) -> Stage:
        """A stage that starts from values of an earlier trace. Its inputs keep their fixed sizes.

        Each free size gets a name that begins with `RESERVED`, so that axes which were known to be equal still are.
        """
        stage, labels = cls(tuple(layers), tuple(outputs), {}), dict[Size, str]()
        for name, value in values.items():
            sizes = value.shape
            if value.folded:
                stage.constants[name] = value
                continue
            if isinstance(value.primitive, SizeData):
                stage.size_inputs[name], sizes = value.shape, value.primitive.elements
            shape = tuple(n if isinstance(n, int) else labels.setdefault(n, f"{RESERVED}{len(labels)}") for n in sizes)
            stage.inputs[name] = TensorType(value.dtype, shape)
        return stage


class LoopBody(NamedTuple):
    """A Loop's body. If only a count can end the loop, it also comes in a form that leaves the host out."""

    plain: Stage
    """Its inputs start with the iteration, the condition and the carried values. Scan outputs get a first axis of 1."""
    first: Stage | None = None
    """The first iteration, which also takes the number of `TRIPS`. It gives a tensor for each that `steady` reads."""
    steady: Stage | None = None
    """A later iteration. Each output is named `NEXT` and then the input whose tensor it is to be written into."""


@dataclass(frozen=True, eq=False)
class Cut:
    """How a run goes on after a stage whose trace stopped early. That trace's outputs are the tensors to carry."""

    rest: Stage
    passed: dict[str, str]
    """Values that are the stage's own inputs, with the names that they had."""
    size_values: dict[str, Value]
    """Values that follow from sizes alone."""
    read_back: frozenset[str]
    """The outputs that the host needs."""
    layer: Layer | None = None
    """A layer that the run itself carries out first: a Loop, or one for the host."""
    constants: dict[str, Value] = field(default_factory=dict)
    """That layer's constant inputs."""
    body: LoopBody | None = None

    @property
    def stages(self) -> list[Stage]:
        return [self.rest, *filter(None, self.body or ())]


def pooled_stage(stage: Stage, carry: Carry, fixed: Iterable[tuple[str, int, int]]) -> Stage:
    """The form of a first stage that keeps its state in pools. `fixed` gives sizes to free axes of its other inputs."""
    carried = {x.input: x.input for group in carry for x in group}
    inputs = {name: declared for name, declared in stage.inputs.items() if name not in carried}
    for name, axis, size in fixed:
        dtype, shape = inputs[name]
        inputs[name] = TensorType(dtype, shape and (*shape[:axis], size, *shape[axis + 1 :]))
    counts: dict[str, int | None] = {}
    for number, group in enumerate(carry):
        names = GroupInputs.of(number)
        counts |= {names.capacity: None, names.length: 1 if group[0].axis is None else None}
    return with_pools(replace(stage, inputs=inputs), carry, carried, counts)


def with_pools(stage: Stage, carry: Carry, placeholders: dict[str, str], counts: Mapping[str, int | None]) -> Stage:
    """`counts` are the inputs that give numbers of rows. Those that are None may vary."""
    inputs = stage.inputs | {name: TensorType(COUNT, (count,)) for name, count in counts.items()}
    size_inputs = stage.size_inputs | dict.fromkeys(counts, (1,))
    return replace(stage, inputs=inputs, size_inputs=size_inputs, carry=carry, placeholders=placeholders)
