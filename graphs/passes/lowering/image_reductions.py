"""Reduces a channels-last picture of any size row by row, and then over its rows.

Reduced at once, it would give work to only as many lanes as it has channels. And a large one would be split in any
case (splitting.py), so that a new size could need new kernels.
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
