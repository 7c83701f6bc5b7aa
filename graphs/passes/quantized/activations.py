"""Lets a matmul round its activations to bytes, where the model permits that and the device has integer dot products.

MatMulNBits and QMoE permit it with `accuracy_level` 4. For a block of activations a ≈ p · s, and one of weights
(q − z) · t, four of the products p · q then take one instruction:

    Σ a · (q − z) · t  ≈  (Σ p · q  −  z · Σ p) · (s · t)

One row is rounded just as many are. But a device with cooperative matrices rounds only up to `GEMV_ROWS` rows.
"""

from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.primitives import Bits, FoldBarrier, IndexedWeights, Map, MatMul, QuantizingMatMul, View
from lahar.graphs.ir.sizes import multiple_of
from lahar.graphs.ir.steps import is_view
from lahar.graphs.ir.values import Value, make
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized
from lahar.graphs.passes.quantized.dot_products import has_dot_products
from lahar.graphs.passes.rewrite import Context

BLOCK = QuantizingMatMul.BLOCK

OPERANDS = 5
"""The operands that the kernel needs: activations, codes, scales, zero points, and an indexed matmul's indices."""


class BlockWeights(NamedTuple):
    """The values behind a matmul's right side, `(codes - zeros) * scales`. Each has K along its last axis."""

    product: Value
    codes: Value
    zeros: Value
    scales: Value
    bits: int
    accuracy_level: int


def quantize_activations(value: Value, context: Context) -> Value | None:
    target = context.target
    if value.primitive != MatMul() or value.dtype != np.float32 or not has_dot_products(target):
        return None
    weights = block_weights(value.inputs[1])
    if not weights or weights.accuracy_level != 4 or target.max_operands < OPERANDS:
        return None
    return None if target.matrices and value.shape[-2] > GEMV_ROWS else make(QuantizingMatMul(), value.inputs)


def block_weights(b: Value) -> BlockWeights | None:
    """Takes a right side apart, if each `BLOCK` values of k have whole words of codes, one zero point and one scale."""
    product = _source(b, b.rank - 2, BLOCK) if is_dequantized(b) else None
    if product is None or product.primitive != Map("multiply") or product.inputs[0].primitive != Map("subtract"):
        return None
    (codes, zeros), scales = product.inputs[0].inputs, product.inputs[1]
    if not all(isinstance(x.primitive, View) and x.primitive.walks[-1] is None for x in (zeros, scales)):
        return None
    floats = _source(codes, codes.rank - 1, BLOCK)
    if floats is None or floats.primitive != Map("cast"):
        return None
    unpacked = _source(floats.inputs[0], floats.rank - 1, BLOCK)
    if unpacked is None or not isinstance(bits := unpacked.primitive, Bits) or bits.width == 1:
        return None
    (packed,) = unpacked.inputs
    if not isinstance(packed.primitive, FoldBarrier) or _source(packed, packed.rank - 1, 4) is None:
        return None
    return BlockWeights(product, codes, zeros, scales, bits.width, packed.primitive.accuracy_level)


def _source(x: Value, axis: int, run: int) -> Value | None:
    """Returns the value beneath any views and indexing, or None if they break up the runs along an axis.

    Each aligned `run` of elements along `axis` of x must be an aligned run along the last axis of that value.
    """
    if not multiple_of(x.shape[axis], run):
        return None
    if isinstance(x.primitive, IndexedWeights):
        return _source(x.inputs[0], axis - x.rank + 3, run)
    if isinstance(view := x.primitive, View):
        if (walk := view.walks[axis]) is None or walk.step != 1:
            return None
        steps = [
            other.step for other in view.walks[:axis] + view.walks[axis + 1 :] if other and other.axis == walk.axis
        ]
        is_aligned = all(multiple_of(n, run) for n in (view.starts[walk.axis], *steps))
        return _source(x.inputs[0], walk.axis, run) if is_aligned else None
    if axis != x.rank - 1:
        return None
    return _source(x.inputs[0], x.inputs[0].rank - 1, run) if is_view(x) else x
