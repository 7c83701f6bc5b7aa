"""Lowers a softmax to two reductions, which fusion then puts in one kernel."""

import math

from lahar.graphs.ir.arrays import reduce
from lahar.graphs.ir.primitives import Softmax
from lahar.graphs.ir.values import Value, apply, where
from lahar.graphs.passes.rewrite import Context


def lower_softmax(value: Value, context: Context) -> Value | None:
    if not isinstance(softmax := value.primitive, Softmax):
        return None
    (x,) = value.inputs
    top = reduce("maximum", x, softmax.axes)
    powers = apply("exp", x - (where(top > -math.inf, top, 0) if softmax.zero_if_masked else top))
    total = reduce("add", powers, softmax.axes)
    return powers * (where(apply("equal", total, 0), 0, 1 / total) if softmax.zero_if_masked else 1 / total)
