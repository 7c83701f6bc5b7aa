"""A softmax becomes part of the product that it weighs, or else two reductions."""

import math
from collections import Counter

from lahar.graphs.arrays import reduce, reshape
from lahar.graphs.layout import keeps_order
from lahar.graphs.primitives import Attend, Map, MatMul, Softmax
from lahar.graphs.values import Value, apply, make, where

WIDEST_HEAD = 256
"""A lane's share of the result has to fit in its registers."""


def fuse_attention(value: Value, readers: Counter[Value]) -> Value | None:
    if not isinstance(value.primitive, MatMul) or value.dtype.name not in ("float16", "float32"):
        return None
    (shares, values), features = value.inputs, value.shape[-1]
    source = shares
    while readers[source] == 1 and (keeps_order(source) or source.primitive == Map("cast")):
        source = source.inputs[0]
        if source.dtype.name not in ("float16", "float32"):
            return None
    if not isinstance(softmax := source.primitive, Softmax) or readers[source] > 1:
        return None
    along_rows = softmax.axes == (source.rank - 1,) and source.shape[-1] == shares.shape[-1]
    if not along_rows or not isinstance(features, int) or not 0 < features <= WIDEST_HEAD:
        return None
    return make(Attend(softmax.forgiving), [reshape(source.inputs[0], shares.shape), values], value.shape, value.dtype)


def lower_softmax(value: Value) -> Value | None:
    if not isinstance(softmax := value.primitive, Softmax):
        return None
    (x,) = value.inputs
    top = reduce("maximum", x, softmax.axes)
    powers = apply("exp", x - (where(top > -math.inf, top, 0) if softmax.forgiving else top))
    total = reduce("add", powers, softmax.axes)
    return powers * (where(apply("equal", total, 0), 0, 1 / total) if softmax.forgiving else 1 / total)
