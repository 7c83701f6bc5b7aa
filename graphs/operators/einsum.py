"""Einsum, as matmuls of two operands at a time, the cheapest pair first."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, gather, matmul, merge_axes, move_axis, reduce, reshape, transpose
from lahar.graphs.ir.sizes import Shape, Size, equal, product
from lahar.graphs.ir.values import Value, broadcast, broadcast_shapes, cast, describe
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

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
        x, labels = self
        while twice := next((label for label in labels if labels.count(label) > 1), None):
            first, second = labels.index(twice), labels.rindex(twice)
            if not equal(x.shape[first], x.shape[second]):
                raise GraphError(f"the axes labelled {twice!r} differ in size in {describe(self.value.shape)}")
            square = merge_axes(move_axis(move_axis(x, second, -1), first, -1), x.rank - 2, x.rank)
            x = gather(square, arange(x.shape[first]) * (x.shape[first] + 1), x.rank - 2)
            labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + twice
        kept = [axis for axis, label in enumerate(labels) if label in wanted]
        summed = reduce("add", x, set(range(x.rank)) - set(kept))
        return _Term(reshape(summed, (x.shape[axis] for axis in kept)), "".join(labels[axis] for axis in kept))

    def spread(self, labels: str) -> Value:
        """With an axis for each of `labels`, of size 1 where it has none of its own."""
        own = self.ordered("".join(label for label in labels if label in self.labels))
        return reshape(own, (self.sizes(label)[0] if label in self.labels else 1 for label in labels))


def _needed(terms: Sequence[_Term], without: Sequence[int], wanted: str) -> str:
    """The labels that must outlast the contraction of some terms."""
    return wanted + "".join(term.labels for number, term in enumerate(terms) if number not in without)


def _cheapest_pair(terms: Sequence[_Term], wanted: str) -> tuple[int, ...]:
    """The pair with the smallest result. Left to right, a chain can build a tensor far larger than any operand."""

    def result_size(pair: tuple[int, ...]) -> Size:
        sizes = {
            label: n for i in pair for label, n in zip(terms[i].labels, terms[i].value.shape, strict=True) if n != 1
        }
        return product(size for label, size in sizes.items() if label in _needed(terms, pair, wanted))

    return min(combinations(range(len(terms)), 2), key=result_size)


def _contract(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.keeping(wanted + b.labels), b.keeping(wanted + a.labels)
    batch, inner = ("".join(x for x in a.labels if x in b.labels and (x in wanted) == kept) for kept in (True, False))
    rows, columns = ("".join(x for x in own.labels if x not in other.labels) for own, other in [(a, b), (b, a)])
    if not inner:
        return _Term(a.spread(batch + rows + columns) * b.spread(batch + rows + columns), batch + rows + columns)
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
    terms = [term.keeping(_needed(terms, [number], wanted)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = pair = _cheapest_pair(terms, wanted)
        terms[first] = _contract(terms[first], terms[second], _needed(terms, pair, wanted))
        del terms[second]
    return cast(terms[0].keeping(wanted).ordered(wanted), operands[0].dtype)
