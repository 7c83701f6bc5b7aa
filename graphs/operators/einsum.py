"""Einsum, as matrix products from left to right."""

from typing import NamedTuple

from lahar.graphs.arrays import arange, matmul, reduce, reshape, transpose
from lahar.graphs.errors import GraphError
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.sizes import Shape, product
from lahar.graphs.values import Value, apply, broadcast, broadcast_shapes, cast, where

_BATCH = "".join(map(chr, range(0x100, 0x140)))
"""Labels for the axes that an ellipsis stands for."""


class _Term(NamedTuple):
    value: Value
    labels: str

    def ordered(self, labels: str) -> Value:
        return transpose(self.value, map(self.labels.index, labels))

    def sizes(self, labels: str) -> Shape:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def keeping(self, wanted: str) -> "_Term":
        """With the diagonal taken over repeated labels, and those not wanted summed away."""
        x, firsts = self.value, [self.labels.index(label) for label in self.labels]
        for axis, first in enumerate(firsts):
            if first != axis:
                x = where(apply("equal", *(arange(x.shape[i], x.rank, i) for i in (first, axis))), x, 0)
        kept = [axis for axis, first in enumerate(firsts) if first == axis and self.labels[axis] in wanted]
        summed = reduce("add", x, set(range(x.rank)) - set(kept))
        return _Term(reshape(summed, (x.shape[axis] for axis in kept)), "".join(self.labels[axis] for axis in kept))


def _contract(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.keeping(wanted + b.labels), b.keeping(wanted + a.labels)
    batch, inner = ("".join(x for x in a.labels if x in b.labels and (x in wanted) == kept) for kept in (True, False))
    rows, columns = ("".join(x for x in own.labels if x not in other.labels) for own, other in [(a, b), (b, a)])
    depth = broadcast_shapes(a.sizes(inner), b.sizes(inner))
    left = broadcast(a.ordered(batch + rows + inner), a.sizes(batch + rows) + depth)
    right = broadcast(b.ordered(batch + inner + columns), b.sizes(batch) + depth + b.sizes(columns))
    result = matmul(
        reshape(left, (*a.sizes(batch), product(a.sizes(rows)), product(depth))),
        reshape(right, (*b.sizes(batch), product(depth), product(b.sizes(columns)))),
    )
    return _Term(reshape(result, result.shape[:-2] + a.sizes(rows) + b.sizes(columns)), batch + rows + columns)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = []
    for x, labels in zip(operands, left.split(","), strict=True):
        terms.append(_Term(widened(x), labels.replace("...", _BATCH[: max(x.rank - len(labels) + 3, 0)][::-1])))
        if len(terms[-1].labels) != x.rank:
            raise GraphError(f"{labels!r} does not fit a tensor of rank {x.rank}")
    every = "".join(term.labels for term in terms)
    right = right if arrow else "..." + "".join(sorted(x for x in every if every.count(x) == 1 and x not in _BATCH))
    wanted = right.replace("...", "".join(x for x in reversed(_BATCH) if x in every))
    result, *rest = terms
    while rest:
        result = _contract(result, rest.pop(0), wanted + "".join(term.labels for term in rest))
    return cast(result.keeping(wanted).ordered(wanted), operands[0].dtype)
