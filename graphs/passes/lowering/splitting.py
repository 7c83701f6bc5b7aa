"""Splits primitives that are too much for one kernel, or for one workgroup."""

from dataclasses import replace

from lahar.graphs.ir.arrays import concat, copy, flip, narrow, reduce, reduce_chunks, shift
from lahar.graphs.ir.primitives import Concat, Reduce, Scan, identity_of
from lahar.graphs.ir.sizes import product, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make
from lahar.graphs.passes.rewrite import Context

LONGEST_REDUCTION = 8192
LONGEST_SERIAL_SCAN = 32768
CHUNK = 1024
"""How many elements of a long reduction or scan one lane, or one workgroup, takes."""


def split(value: Value, context: Context) -> Value | None:
    target = context.target
    match value.primitive:
        case _ if not target.runs_kernels:
            return None
        case Reduce() as fold if product(value.inputs[0].shape[axis] for axis in fold.axes) > LONGEST_REDUCTION:
            return _reduce_in_stages(fold, value.inputs[0])
        case Scan() as scan:
            return (_scan_in_chunks if scan.may_regroup(value.dtype) else _scan_in_order)(scan, value.inputs[0], target)
        case Concat(axis) if len(value.inputs) > target.max_operands:
            return concat_in_stages(list(value.inputs), axis, target.max_operands)
    return None


def concat_in_stages(parts: list[Value], axis: int, most: int) -> Value:
    """Concatenates so that no step reads more than `most` parts."""
    while len(parts) > most:
        parts = [copy(concat(parts[start : start + most], axis)) for start in range(0, len(parts), most)]
    return concat(parts, axis)


def _reduce_in_stages(fold: Reduce, x: Value) -> Value:
    """Reduces in stages, which keeps every loop short, gives more lanes work, and loses less to rounding."""
    axes = sorted(fold.axes, key=lambda axis: traced_value(x.shape[axis]))
    while product(x.shape[axis] for axis in axes) > LONGEST_REDUCTION:
        if x.shape[axes[-1]] > LONGEST_REDUCTION:
            x = reduce_chunks(fold.function, x, axes[-1], CHUNK)
        else:
            x = reduce(fold.function, x, [axes.pop()])
    return reduce(fold.function, x, axes)


def _scan_in_chunks(scan: Scan, x: Value, target: Target) -> Value:
    """Scans all chunks in parallel. Each chunk starts from the scanned totals of the chunks before it."""
    function, axis = scan.function, scan.axis
    if x.shape[axis] <= CHUNK:
        return make(scan, [x])
    totals = reduce_chunks(function, flip(x, axis) if scan.reverse else x, axis, CHUNK)
    carries = shift(_scan_in_chunks(Scan(function, axis), totals, target), axis, 1, identity_of(function, x.dtype))
    return make(replace(scan, chunk=CHUNK), [x, carries])


def _scan_in_order(scan: Scan, x: Value, target: Target) -> Value:
    """Scans one piece after another. Each piece starts from the last element of the piece before it."""
    axis, length = scan.axis, LONGEST_SERIAL_SCAN
    if x.shape[axis] <= length:
        return make(scan, [x])
    x, piece = flip(x, axis) if scan.reverse else x, Scan(scan.function, axis)
    parts = [make(piece, [narrow(x, axis, 0, length)])]
    while (rest := x.shape[axis] - length * len(parts)) > 0:
        terms = narrow(x, axis, length * len(parts), min(rest, length))
        parts.append(make(replace(piece, chunk=length), [terms, narrow(parts[-1], axis, length - 1, 1)]))
    result = concat_in_stages(parts, axis, target.max_operands)
    return flip(result, axis) if scan.reverse else result
