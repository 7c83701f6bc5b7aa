"""Puts the operands of a recurrence into the form that its kernels read fastest."""

from lahar.graphs.ir.arrays import copy, insert_axis, narrow, pad, pick, reshape, transpose
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make
from lahar.graphs.passes.lowering.splitting import concat_in_stages
from lahar.graphs.passes.rewrite import Context


def prepare_recurrence(value: Value, context: Context) -> Value | None:
    target = context.target
    if not isinstance(value.primitive, Recurrence) or not target.runs_kernels:
        return None
    weights, state, *series = value.inputs
    if len(value.inputs) >= target.bindings:  # Stacked, the inputs over time take one binding.
        stack = copy(concat_in_stages([insert_axis(x, 0) for x in series], 0, target.max_operands))
        series = [pick(stack, 0, number) for number in range(len(series))]
    return make(value.primitive, [_in_panels(weights, target), state, *series])


def panel_width(target: Target) -> int:
    """Returns how many units' weights are stored together. A workgroup has this many lanes, or a multiple of it."""
    return target.subgroup if target.subgroup_is_simd else 64


def _in_panels(weights: Value, target: Target) -> Value:
    """Returns the same weights, stored so that the lanes of a panel read one straight run for each gate.

    Where a lane loads four elements at once, those are four terms of its own sum.
    """
    (gates, hidden, _), width, depth = weights.shape, panel_width(target), 1 if target.uniform_pointers else 4
    runs, panels = ceil_div(hidden, depth), ceil_div(hidden, width)
    whole = pad(weights, [(0, runs * depth - hidden), (0, panels * width - hidden)])
    packed = copy(transpose(reshape(whole, (gates, runs, depth, panels, width)), (3, 0, 1, 4, 2)))
    return narrow(narrow(reshape(transpose(packed, (1, 2, 4, 0, 3)), whole.shape), 1, 0, hidden), 2, 0, hidden)
