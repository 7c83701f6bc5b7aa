"""The primitive behind LSTM, GRU and RNN: one program serves every length of sequence."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.arrays import full, narrow, transpose
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Batch, Input, Node, Primitive
from lahar.graphs.ir.sizes import Shape, Size, Sizes, equal
from lahar.graphs.ir.values import Value, broadcast, evaluate, make, toposort

Sums = dict[int, Value]
"""For each gate of a turn, what stands for the product with its weights."""


class Turn(NamedTuple):
    """A matmul, and the elementwise work after it. Most cells take one for each time step, and some GRUs take two."""

    source: int
    """The part whose newest value is multiplied."""
    sums: Sums
    parts: dict[int, Value]
    """The new value of each part that it sets."""


@dataclass(frozen=True, eq=False)
class Recurrence(Primitive):
    """From weights (gates, hidden, hidden), a first state (parts, batch, hidden) and some inputs (time, batch, hidden)
    to the parts before the first time step and after each, (1 + time, parts, batch, hidden). There is at
    least one time step.

    The last turn sets the state, which is the first parts. Each earlier turn adds parts of its own after those, which
    start as zeros. A turn computes its parts from its sums, the `parts` that were set before it, and the `series`.
    """

    parts: tuple[Value, ...] = field(repr=False)
    """What stands for the newest value of each part."""
    series: tuple[Value, ...] = field(repr=False)
    """What stands for each input at this time step."""
    turns: tuple[Turn, ...] = field(repr=False)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    lasting_name = False

    @property
    def transcendental(self) -> bool:
        cells = toposort([value for turn in self.turns for value in turn.parts.values()])
        return any(value.primitive.transcendental for value in cells)

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (1 + inputs[2].shape[0], len(self.parts), *inputs[1].shape[1:])

    def operations(self, node: Node) -> Size:
        steps, batch, _ = node.inputs[2].shape
        return 2 * steps * batch * node.inputs[0].count

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None if batch.axis in (None, 2) and batch.sources[0] is None else "recurs along the batch"

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        weights, first, *series = inputs
        result, given = np.zeros(shape, first.dtype), dict(zip(self.parts, first, strict=False))
        result[0, : len(first)] = first
        for time in range(1, shape[0]):
            given.update(zip(self.series, (x[time - 1] for x in series), strict=True))
            for turn in self.turns:
                given |= {total: given[self.parts[turn.source]] @ weights[gate] for gate, total in turn.sums.items()}
                for part, value in turn.parts.items():
                    result[time, part] = evaluate(value, sizes, given)
                given |= {self.parts[part]: result[time, part] for part in turn.parts}
        return result


Cell = Callable[[Sums, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""From the sums, the parts that have been set and the inputs at this time step, to the parts that a turn sets."""


def recur(cells: Sequence[tuple[range, Cell]], weights: Value, state: Value, series: Sequence[Value]) -> Value:
    """The state after each time step. `weights` has a row for each unit of each gate, as ONNX stores them.

    Each cell is a turn, and comes with its gates. Their weights multiply the first part that the turn before it set.
    """

    def argument() -> Value:
        return make(Input("cell"), (), (), state.dtype)

    parts, inputs = [argument() for _ in range(int(state.shape[0]))], [argument() for _ in series]
    turns: list[Turn] = []
    for number, (gates, cell) in enumerate(cells, 1):
        sums, is_last = {gate: argument() for gate in gates}, number == len(cells)
        values = dict(enumerate(cell(sums, parts, inputs), 0 if is_last else len(parts)))
        turns.append(Turn(min(turns[-1].parts) if turns else 0, sums, values))
        parts += [argument() for _ in values if not is_last]
    shape = series[0].shape[0], *state.shape[1:]
    if equal(shape[0], 0):
        return full((shape[0], *state.shape), 0, state.dtype)
    operands = [transpose(weights, (0, 2, 1)), state, *(broadcast(x, shape) for x in series)]
    result = make(Recurrence(tuple(parts), tuple(inputs), tuple(turns)), operands)
    return narrow(narrow(result, 0, 1, shape[0]), 1, 0, state.shape[0])
