"""Makes an integer matmul or convolution of one whose operands are both dequantised bytes, as in a QDQ model.

    Σ (a · s) · (b · t)  =  (Σ a · b) · (s · t)

That needs one scale s for the input, and one t for each column of the weights. It only moves roundings inside the sum,
and it is done only where the integers then go through dot products.
"""

import numpy as np

from lahar.graphs.ir.arrays import move_axis, reduce, reshape
from lahar.graphs.ir.primitives import Convolution, Map, MatMul, Pad
from lahar.graphs.ir.steps import is_view
from lahar.graphs.ir.values import Value, cast, evaluate, make
from lahar.graphs.passes.quantized.dot_products import has_dot_products, summed_axes, use_dot_products
from lahar.graphs.passes.quantized.integer_matmul import MOVING, byte_range
from lahar.graphs.passes.quantized.weights import as_quantized
from lahar.graphs.passes.rewrite import Context

DEEPEST_WITHOUT_WRAPPING = 2**31 // 255**2
"""A longer sum might wrap in int32, which the graph's floats would not."""

SCALES = 2.0**-40, 2.0**40
"""The range of scales within which no term or sum leaves the normal floats, in either form."""


def multiply_codes(value: Value, context: Context) -> Value | None:
    primitive = value.primitive
    if value.dtype != np.float32 or not isinstance(primitive, MatMul | Convolution):
        return None
    a, b = value.inputs
    if not (has_dot_products(context.target) and b.folded and b.count != 0):
        return None
    if not ((scaled := _without_scale(a)) and (weights := as_quantized(b)) and byte_range(weights.codes)):
        return None
    (codes, s), axes = scaled, summed_axes(value)
    t = reduce("maximum", weights.scales, axes)
    if (
        weights.working != np.float32
        or b.count // t.count > DEEPEST_WITHOUT_WRAPPING
        or evaluate(weights.scales < t).any()
    ):
        return None
    if not all(SCALES[0] < abs(x).min() <= abs(x).max() < SCALES[1] for x in (evaluate(s), evaluate(t))):
        return None
    integers = make(primitive, [codes, cast(weights.codes, np.int32)], value.shape)
    if (sums := use_dot_products(integers, context)) is None:
        return None
    return cast(sums, np.float32) * (s * (move_axis(t, 0, 1) if isinstance(primitive, Convolution) else t))


def _without_scale(x: Value, depth: int = 8) -> tuple[Value, Value] | None:
    """Splits dequantised bytes into their integers and their one constant scale. Returns None for any other value."""
    if isinstance(x.primitive, MOVING) and not (isinstance(x.primitive, Pad) and x.primitive.fill != 0):
        inner = _without_scale(x.inputs[0], depth - 1) if depth else None
        return inner and (make(x.primitive, [inner[0]], x.shape), inner[1])
    if x.primitive != Map("multiply") or not byte_range(x.inputs[0]):
        return None
    codes, scale = x.inputs
    while is_view(scale) and scale.count != 1:
        scale = scale.inputs[0]
    return (_in_int32(codes), reshape(scale, ())) if scale.folded and scale.count == 1 else None


def _in_int32(x: Value) -> Value:
    """Returns the same bytes less a zero point, with the subtraction done in integers."""
    if x.dtype.kind in "iu":
        return cast(x, np.int32)
    inputs = [_in_int32(each) for each in x.inputs]
    return inputs[0] if x.primitive == Map("cast") else make(x.primitive, inputs, x.shape)
