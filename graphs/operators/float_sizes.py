"""Shape arithmetic that passes through floats, such as floor(1.5 * float(width)), worked out symbolically.

Evaluating it would tie the program to one width, and compile new kernels for every other. So each float is followed as
an exact fraction of sizes, and rounded as its type rounds. The only guards are on a float's sign and exponent.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.constants import SMALL, fold_sizes, known_sizes
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Concat, Gather, Map, Reshape, SizeData, View
from lahar.graphs.ir.sizes import Expression, Size, Sizes, equal
from lahar.graphs.ir.values import Value, evaluate, make, size_data, toposort

PRECISION = {"float32": 24, "float64": 53}
"""Significant bits."""


class Ratio(NamedTuple):
    """`up / down`, where `down` is positive."""

    up: Size
    down: Size = 1

    def rounded(self, bits: int) -> "Ratio":
        """The nearest float with that many significant bits, ties to even."""
        up, down = self
        dyadic = isinstance(down, int) and down.bit_count() == 1
        if (dyadic and -(1 << bits) <= up <= 1 << bits) or equal(up, 0):
            return self
        if up < 0:
            return Ratio(-up, down).rounded(bits).times(Ratio(-1))
        shift = bits - 1
        while up * 2 ** max(shift, 0) >= down * 2 ** (bits - min(shift, 0)):
            shift -= 1
        while 2 * up * 2 ** max(shift, 0) < down * 2 ** (bits - min(shift, 0)):
            shift += 1
        scale = Ratio(2 ** max(-shift, 0), 2 ** max(shift, 0))
        up, down = up * scale.down, down * scale.up
        # The quotient of two floats is never halfway between two floats, so only a dyadic fraction can tie.
        return Ratio((2 * up + down + (up // down % 2 - 1 if dyadic else 0)) // (2 * down)).times(scale)

    def times(self, other: "Ratio") -> "Ratio":
        return Ratio(self.up * other.up, self.down * other.down)

    def floor(self) -> Size:
        return self.up // self.down


class _NotSymbolic(Exception):
    """A value depends on data, or on a function that fractions cannot follow."""


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    if equal(b.up, 0):
        raise _NotSymbolic
    return a.times(Ratio(b.down, b.up) if b.up > 0 else Ratio(-b.down, -b.up))


def _less(a: Ratio, b: Ratio) -> bool:
    return a.up * b.down < b.up * a.down


def _ceil(a: Ratio) -> Ratio:
    return Ratio((a.up + a.down - 1) // a.down)


_FUNCTIONS: dict[str, Callable[..., Ratio]] = {
    "add": lambda a, b: Ratio(a.up * b.down + b.up * a.down, a.down * b.down),
    "subtract": lambda a, b: Ratio(a.up * b.down - b.up * a.down, a.down * b.down),
    "multiply": Ratio.times,
    "divide": _quotient,
    "negative": lambda a: Ratio(-a.up, a.down),
    "maximum": lambda a, b: b if _less(a, b) else a,
    "minimum": lambda a, b: a if _less(a, b) else b,
    "floor": lambda a: Ratio(a.floor()),
    "ceil": _ceil,
    "rint": lambda a: Ratio((2 * a.up + a.down - 1 + a.floor() % 2) // (2 * a.down)),
    "cast": lambda a: a,
}


def symbolic_sizes(value: Value | Sequence[int]) -> list[Size]:
    """As `known_sizes`, but sizes that were computed in floats stay symbolic too."""
    if isinstance(value, Value) and isinstance(followed := _follow(value), Value):
        return known_sizes(followed)
    return known_sizes(value)


def symbolic_ratios(value: Value) -> list[Ratio] | None:
    """The elements of a float tensor before their last rounding, or None unless they follow from sizes alone."""
    return followed if isinstance(followed := _follow(value), list) else None


def _follow(result: Value) -> Value | list[Ratio] | None:
    """Floats become lists of ratios, and any other value becomes one that is constant or holds sizes."""
    order = toposort([result], _is_settled)
    if result.folded or not all(Expression not in map(type, x.shape) and x.count <= SMALL for x in order):
        return None
    if not all(x.inputs or _is_settled(x) for x in order) or not any(x.dtype.kind == "f" for x in order):
        return None
    floats: dict[Value, list[Ratio]] = {}
    others: dict[Value, Value] = {}
    try:
        for value in order:
            if value.dtype.kind == "f":
                floats[value] = _float_elements(value, floats, others)
            else:
                others[value] = _as_sizes(value, floats, others)
    except _NotSymbolic:
        return None
    return floats[result] if result in floats else others[result]


def _is_settled(value: Value) -> bool:
    return value.folded or isinstance(value.primitive, SizeData)


def _stored(value: Value, floats: dict[Value, list[Ratio]]) -> list[Ratio]:
    return [ratio.rounded(PRECISION[value.dtype.name]) for ratio in floats[value]]


def _elements(value: Value) -> list[Size]:
    return list(value.primitive.elements) if isinstance(value.primitive, SizeData) else evaluate(value).ravel().tolist()


def _as_sizes(value: Value, floats: dict[Value, list[Ratio]], others: dict[Value, Value]) -> Value:
    if _is_settled(value):
        return value
    if value.primitive == Map("cast") and value.inputs[0] in floats and value.dtype in (np.int32, np.int64):
        truncated = [x.floor() if x.up >= 0 else _ceil(x).up for x in _stored(value.inputs[0], floats)]
        if all(-(2**31) <= size < 2**31 for size in truncated):
            return size_data(truncated, value.shape, value.dtype)
    elif all(x in others for x in value.inputs):
        folded = fold_sizes(make(value.primitive, [others[x] for x in value.inputs], value.shape, value.dtype))
        if _is_settled(folded):
            return folded
    raise _NotSymbolic


def _float_elements(value: Value, floats: dict[Value, list[Ratio]], others: dict[Value, Value]) -> list[Ratio]:
    if value.dtype.name not in PRECISION:
        raise _NotSymbolic
    if value.folded and np.isfinite(contents := evaluate(value)).all():
        return [Ratio(*Fraction(number).as_integer_ratio()) for number in contents.ravel().tolist()]
    match value.primitive:
        case _ if _is_settled(value):
            pass
        case Map("cast") if value.inputs[0] in others:
            return [Ratio(size + 0) for size in _elements(others[value.inputs[0]])]
        case Map(function) if function in _FUNCTIONS:
            return list(map(_FUNCTIONS[function], *(_stored(x, floats) for x in value.inputs)))
        case View(starts) if not all(isinstance(start, int) for start in starts):
            pass
        case View() | Reshape() | Concat() | Gather() if all(x in floats or x.folded for x in value.inputs):
            return _moved(value, floats)
    raise _NotSymbolic


def _moved(value: Value, floats: dict[Value, list[Ratio]]) -> list[Ratio]:
    """Finds where each element comes from by running the primitive on the elements' numbers."""
    ratios: list[Ratio] = []
    inputs: list[Array] = []
    for x in value.inputs:
        if x in floats:
            inputs.append(len(ratios) + np.arange(len(floats[x])).reshape(Sizes({}).shape(x.shape)))
            ratios += floats[x]
        else:
            inputs.append(evaluate(x))
    return [ratios[number] for number in value.primitive.evaluate(inputs, Sizes({}).shape(value.shape), Sizes({})).flat]
