"""Folds a scale and shift per channel, such as a batch norm's, into the weights and bias of the product before it."""

from collections import Counter

from lahar.graphs.arrays import narrow, reshape
from lahar.graphs.primitives import Convolution, Map, MatMul, View
from lahar.graphs.values import Value, make, within_layer


def fold_scale(value: Value, readers: Counter[Value]) -> Value | None:
    if value.primitive not in (Map("multiply"), Map("add")) or value.dtype != "float32":
        return None
    (x, scale), bias = value.inputs, None
    if x.primitive == Map("add") and readers[x] == 1:
        x, bias = x.inputs
    if not isinstance(x.primitive, Convolution | MatMul) or readers[x] > 1 or not x.inputs[1].folded:
        return None

    source, weights = x.inputs
    axis = 1 if isinstance(x.primitive, Convolution) else x.rank - 1
    factors, offsets = _channels(scale, axis), bias and _channels(bias, axis)
    if factors is None or (bias and offsets is None):
        return None
    spread = (factors.count,) + (1,) * (x.rank - 1 - axis)
    if value.primitive == Map("add"):
        return offsets and x + reshape(offsets + factors, spread)
    with within_layer(x.layer):
        scaled = weights * reshape(factors, spread + (1,) * isinstance(x.primitive, Convolution))
        result = make(x.primitive, [source, scaled], x.shape)
    return result + reshape(offsets * factors, spread) if offsets else result


def _channels(value: Value, axis: int) -> Value | None:
    """The constant vector that a value repeats along all its other axes, if it does."""
    for other, size in enumerate(value.shape):
        if other != axis:
            if size != 1 and not (isinstance(value.primitive, View) and value.primitive.walks[other] is None):
                return None
            value = narrow(value, other, 0, 1)
    return reshape(value, [value.count]) if value.folded else None
