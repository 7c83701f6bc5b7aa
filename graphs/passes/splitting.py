"""Splits primitives that are too much for one kernel."""

from lahar.graphs.arrays import concat, copy, pad, reduce, replaced, reshape
from lahar.graphs.primitives import Concat, Reduce
from lahar.graphs.sizes import ceil_div, product, traced_value
from lahar.graphs.target import Target
from lahar.graphs.values import Value

LONGEST_REDUCTION = 8192
PIECE = 1024


def split(value: Value, target: Target) -> Value | None:
    match value.primitive:
        case Reduce() as fold if product(value.inputs[0].shape[axis] for axis in fold.axes) > LONGEST_REDUCTION:
            return _in_stages(fold, value.inputs[0])
        case Concat(axis) if len(value.inputs) > target.operands:
            parts, most = list(value.inputs), target.operands
            while len(parts) > most:
                parts = [copy(concat(parts[start : start + most], axis)) for start in range(0, len(parts), most)]
            return concat(parts, axis)
    return None


def _in_stages(fold: Reduce, x: Value) -> Value:
    """Stages keep every loop short, give more invocations work, and lose less to rounding."""
    for axis in sorted(fold.axes, key=lambda axis: -traced_value(x.shape[axis])):
        while x.shape[axis] > LONGEST_REDUCTION:
            pieces = ceil_div(x.shape[axis], PIECE)
            widths = [(0, pieces * PIECE - size if other == axis else 0) for other, size in enumerate(x.shape)]
            whole = reshape(pad(x, widths, fold.identity(x.dtype)), replaced(x.shape, axis, pieces, PIECE))
            x = reshape(reduce(fold.function, whole, [axis + 1]), replaced(x.shape, axis, pieces))
        x = reduce(fold.function, x, [axis])
    return x
