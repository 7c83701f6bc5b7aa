"""Splits primitives that are too much for one kernel, or for one workgroup."""

from lahar.graphs.arrays import concat, copy, insert_axis, move_axis, pad, pick, reduce, replaced, reshape, split_axis
from lahar.graphs.primitives import Concat, MatMul, Reduce
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import ceil_div, product, traced_value
from lahar.graphs.target import Target
from lahar.graphs.values import Value, make

LONGEST_REDUCTION = 8192
PIECE = 1024
DEEP = 2048


def split(value: Value, target: Target) -> Value | None:
    match value.primitive:
        case Reduce() as fold if product(value.inputs[0].shape[axis] for axis in fold.axes) > LONGEST_REDUCTION:
            return _in_stages(fold, value.inputs[0])
        case Concat(axis) if len(value.inputs) > target.operands:
            parts, most = list(value.inputs), target.operands
            while len(parts) > most:
                parts = [copy(concat(parts[start : start + most], axis)) for start in range(0, len(parts), most)]
            return concat(parts, axis)
        case Recurrence() if len(value.inputs) >= target.bindings:
            return _with_one_series(value, target)
        case MatMul() if target.family == "gpu" and value.dtype.name == "float32":
            return _by_depth(value, target)
    return None


def _with_one_series(value: Value, target: Target) -> Value:
    """A recurrence's inputs over time, stacked so that they take one binding."""
    weights, state, *series = value.inputs
    stack = concat([insert_axis(x, 0) for x in series], 0)
    stack = copy(split(stack, target) or stack)
    return make(value.primitive, [weights, state, *(pick(stack, 0, n) for n in range(len(series)))], value.shape)


def _by_depth(value: Value, target: Target) -> Value | None:
    """A long sum with too few tiles to fill the device is summed in parts, which a second kernel adds."""
    (a, b), (*batch, rows, columns), depth = value.inputs, value.shape, value.inputs[0].shape[-1]
    if not isinstance(depth, int) or depth < DEEP or depth % 64:
        return None
    if product(batch) * ceil_div(rows, 64) * ceil_div(columns, 64) * 2 > target.cores:
        return None
    parts = max(n for n in range(2, 9) if depth % (32 * n) == 0)
    lefts, rights = (split_axis(x, axis, parts, depth // parts) for x, axis in [(a, -1), (b, -2)])
    sums = make(MatMul(), [move_axis(lefts, -2, -3), rights], (*batch, parts, rows, columns))
    return pick(reduce("add", sums, [-3]), -3, 0)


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
