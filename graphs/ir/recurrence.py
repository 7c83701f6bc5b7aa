"""The primitive behind LSTM, GRU and RNN: one program serves every length of sequence."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lahar.graphs.ir.arrays import copy, transpose
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Batch, Input, Node, Primitive
from lahar.graphs.ir.sizes import Shape, Size, Sizes
from lahar.graphs.ir.values import Value, broadcast, evaluate, make


@dataclass(frozen=True, eq=False)
class Recurrence(Primitive):
    """From weights (gates, hidden, hidden), a first state (parts, batch, hidden) and some inputs (time, batch, hidden)
    to the state after each time step, (time, parts, batch, hidden).

    `cell` is elementwise. It gives each part of the new state from `arguments`: the old state's first part times each
    gate's weights, then the old state's parts, then the inputs at this step.
    """

    arguments: tuple[Value, ...] = field(repr=False)
    cell: tuple[Value, ...] = field(repr=False)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    lasting_name = False

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (inputs[2].shape[0], *inputs[1].shape)

    def operations(self, node: Node) -> Size:
        steps, _, batch, _ = node.shape
        return 2 * steps * batch * node.inputs[0].count

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None if batch.axis in (None, 2) and batch.sources[0] is None else "recurs along the batch"

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        weights, state, *series = inputs
        states = np.empty(shape, state.dtype)
        for time in range(shape[0]):
            given = dict(zip(self.arguments, [*(state[0] @ weights), *state, *(x[time] for x in series)], strict=True))
            for part, value in enumerate(self.cell):
                states[time, part] = evaluate(value, sizes, given)
            state = states[time]
        return states


Cell = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value]]


def recur(cell: Cell, weights: Value, state: Value, series: Sequence[Value]) -> Value:
    """`weights` has a row for each unit of each gate, as ONNX stores them."""
    counts = int(weights.shape[0]), int(state.shape[0]), len(series)
    groups = [[make(Input("cell"), (), (), state.dtype) for _ in range(count)] for count in counts]
    primitive = Recurrence(tuple(x for group in groups for x in group), tuple(cell(*groups)))
    time = series[0].shape[0]
    inputs = [copy(transpose(weights, (0, 2, 1))), state, *(broadcast(x, (time, *state.shape[1:])) for x in series)]
    return make(primitive, inputs)
