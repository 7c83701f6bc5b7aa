"""Linear attention: each head keeps a matrix, which every token decays, corrects and then queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive
from lahar.graphs.ir.sizes import Shape, Size, Sizes

T = TypeVar("T")


@dataclass(frozen=True)
class LinearAttention(Primitive):
    """The gated delta rule, and the simpler rules that lack its decay or its correction. For each token in turn:

        S = decay * S                         if it is `gated`
        S = S + k ⊗ rate * (v - k @ S)        if it is `delta`, and otherwise S + k ⊗ v
        result = scale * q @ S

    Its first input is S, as (batch, heads, key size, value size). The others are q, k, v, and then the decay and the
    rate if it has them. They are (batch, tokens, heads, n), where n holds one or more queries, a key, a value, a factor
    for all rows of S or one for each, and one number. There is at least one token.

    Result 0 is (batch, tokens, heads, queries * value size). Result 1 is S after each of the last `keep` tokens, along
    a new second axis. `output` says which this value is.
    """

    gated: bool
    delta: bool
    scale: float
    keep: Size = 1
    transposed: bool = False
    """Whether S arrives and leaves with its last two axes swapped."""
    output: int = 0

    @property
    def sizes(self) -> Shape:
        return (self.keep,)

    @property
    def result_index(self) -> int:
        return self.output

    @property
    def call(self) -> Primitive:
        return replace(self, output=0)

    def gates(self, inputs: Sequence[T]) -> tuple[T | None, T | None]:
        """Picks the decay and the rate out of the inputs. Each is None if the primitive has none."""
        return inputs[4] if self.gated else None, inputs[-1] if self.delta else None

    def shape(self, inputs: Sequence[Node]) -> Shape:
        state, q, k, v = (x.shape for x in inputs[:4])
        return (v[0], self.keep, *state[1:]) if self.output else (*v[:3], q[3] // k[3] * v[3])

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (state, q, k, v), (decay, rate) = inputs[:4], self.gates(inputs)
        state, result = state.swapaxes(2, 3) if self.transposed else state, np.empty(shape, state.dtype)
        batch, tokens, heads, size = k.shape
        for token in range(tokens):
            key, update = k[:, token, :, None], v[:, token, :, None]
            if decay is not None:
                state = decay[:, token, :, :, None] * state
            if rate is not None:
                update = rate[:, token, :, None] * (update - key @ state)
            state = state + key.swapaxes(2, 3) * update
            if not self.output:
                queries = q[:, token].reshape(batch, heads, q.shape[3] // size, size)
                result[:, token] = (queries @ state).reshape(batch, *shape[2:]) * self.scale
            elif (slot := token - tokens + shape[1]) >= 0:
                result[:, slot] = state.swapaxes(2, 3) if self.transposed else state
        return result

    def operations(self, node: Node) -> Size:
        """Counts only this result's share of the work: the queries, or the updates of S."""
        _, q, k, v = node.inputs[:4]
        return (k.count * (2 + self.gated + 2 * self.delta) if self.output else 2 * q.count) * v.shape[3]

    def scratch(self, node: Node) -> Size:
        return (node.count + 3 * node.inputs[0].count) * node.dtype.itemsize

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None if {batch.axis, *batch.sources} <= {None, 0} else "recurs along the batch"

    def rereads(self, node: Node, position: int) -> bool:
        """A head's single decay and its rate may be inlined, since they cost little beside its state."""
        return position != 0 and not (position > 3 and node.inputs[position].shape[3] == 1)
