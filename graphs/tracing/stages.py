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
"""The names that a counted loop's stages use: for its trip count, for its failed check, and as its outputs' prefix.

A stage with the input `FAULT` runs many times before anyone looks at its checks, so it notes there which one failed.
"""

COUNT = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Stage:
    """The layers that are yet to run, and the values that they start from."""

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    inputs: dict[str, TensorType]
    size_inputs: dict[str, Shape] = field(default_factory=dict)
    """The real shape of each integer input that is traced as symbolic sizes. `inputs` lists its elements as axes."""
    constants: dict[str, Value] = field(default_factory=dict)
    read_back: frozenset[str] = frozenset()
    """The inputs that were read back, because the stage's first layer asked for their contents."""
    carry: Carry = ()
    """The part of the state that is in pools. Those tensors are not among the `inputs`."""
    placeholders: dict[str, str] = field(default_factory=dict)
    """Maps each value that is read from a pool to the `input` or the `appended` of its carried tensor."""
    stacked: bool = False
    """Whether the stage serves several runs at once. Every input but the size inputs then has a first axis for them."""

    @cached_property
    def tensors(self) -> dict[str, TensorType]:
        """The inputs without the sequences and optionals, which stay on the host."""
        return {name: declared for name, declared in self.inputs.items() if not container_of(declared)}

    @cached_property
    def untyped(self) -> list[str]:
        """The tensors whose type is known only once they have been computed, such as a Loop's results."""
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
        """Returns a graph's first stage, which has all the layers that its outputs need."""
        layers = tuple(layer for layer in needed_layers(graph) if not layer.is_a("Input"))
        return cls(layers, tuple(graph.outputs), dict(graph.inputs))

    @classmethod
    def continuing(cls, layers: Iterable[Layer], outputs: Iterable[str], values: Mapping[str, Value]) -> Stage:
        """Returns a stage that starts from values of an earlier trace. Its inputs keep their fixed sizes.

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
    """A Loop's body as stages. A loop that only its trip count can end also gets two stages that need no host."""

    plain: Stage
    """Any one iteration. Its inputs start with the iteration, the condition and the carried values.

    Its scan outputs have a first axis of 1.
    """
    first: Stage | None = None
    """The first iteration of a counted loop, which also takes `TRIPS`. It makes each tensor that `steady` reads."""
    steady: Stage | None = None
    """A later iteration of a counted loop. Each output is named `NEXT` and then the input that it is written into."""


@dataclass(frozen=True, eq=False)
class Cut:
    """How a run goes on after a stage whose trace stopped early.

    The trace's outputs are the tensors for the next stage.
    """

    rest: Stage
    passed: dict[str, str]
    """Maps the next stage's name for each input that is passed on unchanged to its name in this stage."""
    size_values: dict[str, Value]
    """The values for the next stage that follow from sizes alone, and that the host therefore computes."""
    read_back: frozenset[str]
    """The outputs that the host needs."""
    layer: Layer | None = None
    """A layer that the run carries out between the stages: a Loop, or a layer that the host must compute."""
    constants: dict[str, Value] = field(default_factory=dict)
    """The constant inputs of `layer`."""
    body: LoopBody | None = None

    @property
    def stages(self) -> list[Stage]:
        return [self.rest, *filter(None, self.body or ())]


def pooled_stage(stage: Stage, carry: Carry, fixed: Iterable[tuple[str, int, int]]) -> Stage:
    """Returns a first stage in the form that keeps its state in pools. `fixed` gives sizes to some free input axes."""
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
    """Returns the stage with pools, and with `counts` of rows as more size inputs. A count that is None may vary."""
    inputs = stage.inputs | {name: TensorType(COUNT, (count,)) for name, count in counts.items()}
    size_inputs = stage.size_inputs | dict.fromkeys(counts, (1,))
    return replace(stage, inputs=inputs, size_inputs=size_inputs, carry=carry, placeholders=placeholders)
