"""Sends a prompt through quantised weights on cooperative matrices, where the model permits fp16 activations.

The kernel unpacks each tile of weights into shared memory as fp16, and sums in float32. An fp16 model permits that,
and its activations go as they are. So do MatMulNBits and QMoE from `accuracy_level` 2 on. A decoder's float32
activations may pass 65,504, so each row is first scaled to fit, and its sums are scaled back:

    a @ w  ≈  (fp16(a / s) @ fp16(w)) · s        where s is the row's largest magnitude over 2¹⁴
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from lahar.graphs.ir.arrays import reduce
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.dtypes import E8M0, NARROW, Array, limits
from lahar.graphs.ir.primitives import Bits, FoldBarrier, Map, MatMul, Pad, Reshape, View
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, cast, make, toposort
from lahar.graphs.passes.fp16 import is_widened
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized, matrices_of
from lahar.graphs.passes.rewrite import Context, SortedResults, rewriting

ROW_LARGEST = 2.0**14
"""What a row's largest magnitude is scaled to. Elements down to 2⁻²⁸ of the largest then keep 11 bits."""

WEIGHTS_RANGE = 2.0**-6, 2.0**15
"""Where a bound on the weights must lie. Smaller ones would lose bits as denormals, and larger ones could overflow."""


def unpack_to_fp16(results: Sequence[Value], target: Target) -> list[Value]:
    if not (target.matrices and target.stages_operands):
        return SortedResults.of(results)
    scaled = cache(_scaled_rows)  # Once for all the matmuls that read the same activations.
    # All that reaches a result without being rounded to fp16 on the way.
    unrounded = cache(lambda: set(toposort(results, lambda x: x.folded or x.dtype == np.float16)))

    def rule(value: Value, context: Context) -> Value | None:
        a, b = value.inputs
        if value.primitive != MatMul() or value.dtype != np.float32 or not is_dequantized(b):
            return None
        in_fp16 = is_widened(a) and (target.precision == "fp16" or matrices_of(b) not in unrounded())
        if not (in_fp16 or _accuracy_level(b) >= 2) or value.shape[-2] <= GEMV_ROWS:
            return None
        if not WEIGHTS_RANGE[0] <= _bound(matrices_of(b)) <= WEIGHTS_RANGE[1]:
            return None
        if is_widened(a):
            return make(MatMul(rounds_weights=True), [a, b])
        halves, scales = scaled(a)
        return make(MatMul(rounds_weights=True), [halves, b]) * scales

    return rewriting(rule, on=MatMul)(results, target)


def _accuracy_level(weights: Value) -> int:
    sources = toposort([matrices_of(weights)], lambda x: x.folded)
    return max(x.primitive.accuracy_level for x in sources if isinstance(x.primitive, FoldBarrier))


def _scaled_rows(a: Value) -> tuple[Value, Value]:
    """Returns the rows, scaled and stored as fp16, and their scales. Scales are normal, so an infinity stays one."""
    largest = reduce("maximum", apply("absolute", a), [-1])
    scales = apply("minimum", apply("maximum", largest, 2.0**-100), 2.0**127) * (1 / ROW_LARGEST)
    return cast(cast(a / scales, np.float16), np.float32), scales


def _bound(x: Value) -> float:
    """Returns an upper bound on a value's magnitudes. It reads scales and zero points, but not the small codes."""
    if x.dtype.itemsize == 1 and x.dtype != E8M0:
        return float(limits(x.dtype).max) if x.dtype in NARROW else 255
    match x.primitive:
        case View() | Reshape() | Pad(fill=0) | Map("cast"):
            return _bound(x.inputs[0])
        case Bits(width):
            return (1 << width) - 1
        case Map("add" | "subtract"):
            return sum(map(_bound, x.inputs))
        case Map("multiply"):
            return math.prod(map(_bound, x.inputs))
    return _power_of_two_above(cast(_folded(x), np.float32))


def _folded(x: Value) -> Value:
    """Returns the same value with no fold barriers beneath it, so that the host can compute it."""
    if x.folded:
        return x
    primitive = Reshape() if isinstance(x.primitive, FoldBarrier) else x.primitive
    return make(primitive, list(map(_folded, x.inputs)), x.shape, x.dtype)


@assumable
def _power_of_two_above(numbers: Array) -> float:
    """Returns the largest magnitude, rounded up so that most replacements of a parameter give the same answer."""
    largest = max(float(numbers.max(initial=0)), -float(numbers.min(initial=0)))
    return 2.0 ** math.ceil(math.log2(largest)) if 0 < largest < math.inf else largest
