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
"""For each gate of a substep, the placeholder for its weights' product with the source."""


class Substep(NamedTuple):
    """A matmul and the elementwise work after it. Most cells take one for each time step, and some GRUs take two."""

    source: int
    """The number of the part whose newest value is multiplied by the weights."""
    sums: Sums
    parts: dict[int, Value]
    """The new value of each part that the substep sets, by number."""


@dataclass(frozen=True, eq=False)
class Recurrence(Primitive):
    """A recurrent layer over a whole sequence, which has at least one time step.

    Its inputs are the weights (gates, hidden, hidden), the first state (parts, batch, hidden) and the `series`, each
    (time, batch, hidden). A *part* is one vector of the state, such as an LSTM's h or c. The result is the parts before
    the first time step and after each, as (1 + time, parts, batch, hidden).

    The last substep sets the state, which is the first parts. Each earlier substep adds parts of its own after those,
    which start as zeros. A substep computes its parts from its sums, the `parts` that were set before it, and the
    `series`.
    """

    parts: tuple[Value, ...] = field(repr=False)
    """A placeholder for the newest value of each part."""
    series: tuple[Value, ...] = field(repr=False)
    """A placeholder for each input at the current time step."""
    substeps: tuple[Substep, ...] = field(repr=False)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    has_stable_repr = False

    @property
    def transcendental(self) -> bool:
        cells = toposort([value for substep in self.substeps for value in substep.parts.values()])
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
            for substep in self.substeps:
                given |= {
                    total: given[self.parts[substep.source]] @ weights[gate] for gate, total in substep.sums.items()
                }
                for part, value in substep.parts.items():
                    result[time, part] = evaluate(value, sizes, given)
                given |= {self.parts[part]: result[time, part] for part in substep.parts}
        return result


CellFunction = Callable[[Sums, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""A function from the sums, the parts so far and this time step's inputs, to the parts that a substep sets."""


def recur(cells: Sequence[tuple[range, CellFunction]], weights: Value, state: Value, series: Sequence[Value]) -> Value:
    """Returns the state after each time step. `weights` has a row for each unit of each gate, as ONNX stores them.

    Each of `cells` is one substep and its gates. The gates' weights multiply the first part that the substep before
    set.
    """

    def argument() -> Value:
        return make(Input("cell"), (), (), state.dtype)

    parts, inputs = [argument() for _ in range(int(state.shape[0]))], [argument() for _ in series]
    substeps: list[Substep] = []
    for number, (gates, cell) in enumerate(cells, 1):
        sums, is_last = {gate: argument() for gate in gates}, number == len(cells)
        values = dict(enumerate(cell(sums, parts, inputs), 0 if is_last else len(parts)))
        substeps.append(Substep(min(substeps[-1].parts) if substeps else 0, sums, values))
        parts += [argument() for _ in values if not is_last]
    shape = series[0].shape[0], *state.shape[1:]
    if equal(shape[0], 0):
        return full((shape[0], *state.shape), 0, state.dtype)
    operands = [transpose(weights, (0, 2, 1)), state, *(broadcast(x, shape) for x in series)]
    result = make(Recurrence(tuple(parts), tuple(inputs), tuple(substeps)), operands)
    return narrow(narrow(result, 0, 1, shape[0]), 1, 0, state.shape[0])
