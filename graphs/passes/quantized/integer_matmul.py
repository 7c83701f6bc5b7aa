"""Exact matmuls of 8-bit integers on the float kernels, where there is no faster way (dot_products.py).

float32 holds every integer up to 2²⁴. So the sum is cut into pieces that cannot pass that in any order of adding, and
the pieces are added as int32, which wraps as onnxruntime's accumulators do.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from functools import reduce as fold

import numpy as np

from lahar.graphs.ir.arrays import matmul, move_axis, narrow, pad, pick, reduce, split_axis
from lahar.graphs.ir.dtypes import NARROW
from lahar.graphs.ir.primitives import Copy, Map, MatMul, Pad, Reshape, View
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, cast, evaluate, make
from lahar.graphs.passes.rewrite import Context, rewriting

EXACT = 1 << 24

MOST_ROUNDS = 8
"""The most pieces of a matmul that run one after another, each adding to the last.

With more pieces, each round runs several at once, so that the number of kernels does not grow with the depth.
"""

MOVING = View | Reshape | Pad | Copy


def byte_range(x: Value, depth: int = 16) -> tuple[int, int] | None:
    """Returns the least and the greatest element of a value that is bytes, perhaps less a zero point, in any type.

    Returns None for any other value.
    """
    fixed = x.folded and not x.replaceable
    if x.dtype.name in ("int8", "uint8"):
        limits, known = np.iinfo(x.dtype), evaluate(x) if fixed and x.count != 0 else None
        return (limits.min, limits.max) if known is None else (int(known.min()), int(known.max()))
    if fixed and x.dtype.kind in "iu" and x.count == 1:  # A zero point that was given as a Python number.
        return (number, number) if abs(number := int(evaluate(x).item())) < 256 else None
    exact = isinstance(x.primitive, MOVING) or x.primitive in (Map("cast"), Map("subtract"))
    exact &= x.dtype.kind in "if" and x.dtype not in NARROW
    if not (depth and exact and (first := byte_range(x.inputs[0], depth - 1))):
        return None
    if x.primitive == Map("subtract"):
        zero = byte_range(x.inputs[1], min(depth - 1, 6))
        found = zero and (first[0] - zero[1], first[1] - zero[0])
        return found if found and found[0] > -256 and found[1] < 256 else None
    if isinstance(x.primitive, Pad):
        return (min(first[0], 0), max(first[1], 0)) if x.primitive.fill == 0 else None
    return first


def multiply_in_floats(results: Sequence[Value], target: Target) -> list[Value]:
    @cache
    def floats(x: Value) -> Value:
        """Casts to float32 beneath any windows of a convolution, so that each pixel is cast only once."""
        if isinstance(x.primitive, MOVING):
            return make(x.primitive, [floats(x.inputs[0])], x.shape)
        return cast(x, np.float32)

    return rewriting(partial(_in_pieces, floats), on=MatMul)(results, target)


def _in_pieces(floats: Callable[[Value], Value], value: Value, context: Context) -> Value | None:
    if value.dtype != np.int32 or value.primitive != MatMul() or not context.target.runs_kernels:
        return None
    a, b = value.inputs
    if not ((left := byte_range(a)) and (right := byte_range(b))):
        return None
    depth, largest = a.shape[-1], max(-left[0], left[1], 1)
    most = 1 << (EXACT // (largest * max(-right[0], right[1], 1))).bit_length() - 1
    rounds: Sequence[tuple[Size, Size]] = [(0, depth)]
    if isinstance(depth, int) and depth > most:
        most = max(most, _longest_exact(b, largest) if b.folded and not b.replaceable else 0)
        length = most * int(ceil_div(depth, most * MOST_ROUNDS))
        rounds = [(start, min(length, depth - start)) for start in range(0, depth, length)]
    sums = [_split_k(narrow(floats(a), -1, *cut), narrow(floats(b), -2, *cut), most) for cut in rounds]
    return fold(Value.__add__, sums)


def _longest_exact(weights: Value, largest: int) -> int:
    """Returns the depth of the longest equal pieces that sum exactly with these very weights, or 0 if none does.

    Most weights are far below the greatest, so this often beats the bound from their range.
    """
    sizes, depth = abs(evaluate(weights)), int(weights.shape[-2])
    for length in (depth // count for count in range(1, MOST_ROUNDS + 1) if depth % count == 0):
        if largest * int(np.add.reduceat(sizes, range(0, depth, length), -2, np.int64).max(initial=0)) <= EXACT:
            return length
    return 0


def _split_k(a: Value, b: Value, most: int) -> Value:
    """Multiplies in pieces of at most `most` values of k, as one batched matmul, and adds up the pieces as int32."""
    depth = a.shape[-1]
    if depth <= most:
        return cast(matmul(a, b), np.int32)
    pieces = ceil_div(depth, most)
    spare = (0, pieces * most - depth)
    a, b = split_axis(pad(a, [spare]), -1, pieces, most), split_axis(pad(b, [spare, (0, 0)]), -2, pieces, most)
    return pick(reduce("add", cast(matmul(move_axis(a, -2, -3), b), np.int32), [-3]), -3, 0)
