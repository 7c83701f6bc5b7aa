"""Reduces a channels-last image of a free size along each row first, and then over its rows.

A single reduction would give work to only as many lanes as the image has channels. And splitting.py would split that of
a large image in any case, so that a new size could need new kernels.
"""

from lahar.graphs.ir.arrays import reduce
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import Reduce
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.rewrite import Context


def reduce_rows_first(value: Value, context: Context) -> Value | None:
    if not isinstance(reduction := value.primitive, Reduce) or not context.target.runs_kernels:
        return None
    (x,) = value.inputs
    free = [axis for axis in x.order if axis in reduction.axes and not isinstance(x.shape[axis], int)]
    if len(free) < 2 or fastest_axis(x) in reduction.axes or x.dtype.itemsize < 4:  # Narrow sums would round twice.
        return None
    return reduce(reduction.function, reduce(reduction.function, x, free[-1:]), reduction.axes)
