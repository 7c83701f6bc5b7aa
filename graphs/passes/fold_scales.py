"""Folds a scale for each channel, such as a batch norm's, into the weights of the matmul or convolution before it.

That only moves roundings inside the sum, which a matmul may reorder anyway. It is done where no weight would overflow
or underflow, and so never for weights that are to be stored as fp16. Nothing is folded across a bias, or from one bias
into another: in ((x @ w) + 1) + 1e-8, the second would be absorbed. The kernel's epilogue does those in the graph's
order, at next to no cost.
"""

import numpy as np

from lahar.graphs.ir.arrays import copy, narrow, reshape
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Convolution, Map, MatMul, View
from lahar.graphs.ir.values import Value, make, within_layer
from lahar.graphs.passes.rewrite import Context

LARGEST = 2.0**16
"""The largest scale that is folded. A larger one might make terms overflow that would have cancelled."""

PIECE = 1 << 15
"""How many weights are looked at together. Filling fresh memory for all of them would take longer than the rest."""


def fold_scale(value: Value, context: Context) -> Value | None:
    if value.primitive != Map("multiply") or value.dtype != "float32" or context.target.precision != "fp32":
        return None
    x, scale = value.inputs
    if not isinstance(x.primitive, Convolution | MatMul) or context.readers[x] > 1 or not x.inputs[1].folded:
        return None
    source, weights = x.inputs
    is_convolution = isinstance(x.primitive, Convolution)
    factors = channel_vector(scale, 1 if is_convolution else x.rank - 1)
    if factors is None or not copy(weights).folded or not _stays_normal(weights, factors):
        return None
    with within_layer(x.layer):
        scaled = weights * reshape(factors, (factors.count,) + (1,) * (x.rank - 1) * is_convolution)
        return make(x.primitive, [source, scaled], x.shape)


@assumable
def _stays_normal(weights: Array, factors: Array) -> bool:
    """Whether every weight times every factor is finite, and is a normal float unless the weight is zero."""
    scales, limits, least, most = abs(factors).astype(np.float64), np.finfo(weights.dtype), 1.0, 1.0
    for sizes in map(abs, np.array_split(weights.ravel("K"), weights.size // PIECE + 1)):
        least, most = float(sizes.min(initial=least, where=sizes > 0)), float(sizes.max(initial=most))
    return bool(
        limits.tiny <= least * scales.min(initial=1) and scales.max(initial=1) <= min(LARGEST, limits.max / most)
    )


def channel_vector(value: Value, axis: int) -> Value | None:
    """If a value is a constant vector along `axis`, repeated along all its other axes, returns that vector."""
    for other, size in enumerate(value.shape):
        if other != axis:
            if size != 1 and not (isinstance(value.primitive, View) and value.primitive.walks[other] is None):
                return None
            value = narrow(value, other, 0, 1)
    return reshape(value, [value.count]) if value.folded else None
