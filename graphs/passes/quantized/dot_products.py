"""8-bit matmuls and convolutions through the instruction that multiplies four pairs of signed bytes and adds them up.

Each operand is shifted into the range of a signed byte, the input by one number s and the weights by a number t for
each column, and packed into words. The epilogue takes the shifts out again. All of it wraps as int32:

    Σ a·b  =  Σ (a + s)·(b + t)  −  s · Σ b  −  t · Σ (a + s)

Σ b is a constant. The last term takes a second, narrow matmul, but t is zero for symmetric weights, as most are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lahar.graphs.ir.arrays import full, merge_axes, move_axis, pad, reduce, repeat, reshape, split_axis
from lahar.graphs.ir.primitives import Convolution, Map, MatMul, Pad, Words
from lahar.graphs.ir.sizes import Size, ceil_div, product
from lahar.graphs.ir.steps import is_view
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, cast, constant, evaluate, make
from lahar.graphs.passes.im2col import as_matmul
from lahar.graphs.passes.matmul import DEEPEST
from lahar.graphs.passes.quantized.integer_matmul import byte_range
from lahar.graphs.passes.rewrite import Context


def has_dot_products(target: Target) -> bool:
    """Whether integer dot products are worth using. Lavapipe offers the instruction, but multiplies floats faster."""
    return target.dot_products and not target.subgroup_is_simd


def summed_axes(value: Value) -> Sequence[int]:
    """Returns the axes of its weights that a matmul or a convolution sums over."""
    return [-2] if isinstance(value.primitive, MatMul) else range(1, value.rank)


def use_dot_products(value: Value, context: Context) -> Value | None:
    target, primitive = context.target, value.primitive
    if value.dtype != np.int32 or not isinstance(primitive, MatMul | Convolution) or not has_dot_products(target):
        return None
    (a, b), axes = value.inputs, summed_axes(value)
    if not (b.folded and byte_range(b) and b.count != 0 and b.shape[axes[0]] > 1):
        return None
    if product(b.shape[axis] for axis in axes) > DEEPEST:
        return None
    if (s := _input_shift(a)) is None or (t := _weights_shift(b, axes)) is None:
        return None

    shifted = _shifted(a, s)
    sums, totals = _multiplied(value, shifted, b + t, target), reduce("add", b, axes)
    if isinstance(primitive, Convolution):
        totals, t = move_axis(totals, 0, 1), move_axis(t, 0, 1)
    return sums - s * totals - t * _row_sums(value, shifted, target) if evaluate(t).any() else sums - s * totals


def _multiplied(value: Value, a: Value, b: Value, target: Target) -> Value:
    """Returns the same matmul or convolution as `value`, of the signed bytes a and b."""
    if isinstance(convolution := value.primitive, Convolution):
        words = [_channels_in_words(a, convolution.groups), _channels_in_words(b, 1)]
        return as_matmul(make(convolution, words), target, MatMul(packed=True))
    return make(MatMul(packed=True), [_words(a), move_axis(_words(move_axis(b, -2, -1)), -1, -2)])


def _row_sums(value: Value, a: Value, target: Target) -> Value:
    """Returns what the matmul or convolution would give for the input a if every weight were 1."""
    shape = value.inputs[1].shape
    if not isinstance(convolution := value.primitive, Convolution):
        return _multiplied(value, a, full((*shape[:-1], 1), 1, np.int32), target)
    sums = _multiplied(value, a, full((convolution.groups, *shape[1:]), 1, np.int32), target)
    return repeat(sums, 1, shape[0] // convolution.groups) if convolution.groups > 1 else sums


def _input_shift(a: Value) -> Value | None:
    """Returns the input's zero point as a signed byte, or None unless it has just one."""
    if not byte_range(a):
        return None
    while is_view(a) or isinstance(a.primitive, Pad):
        a = a.inputs[0]
    codes, zero = a.inputs if a.primitive == Map("subtract") else (a, constant(0, np.int32))
    while is_view(zero) and zero.count != 1:
        zero = zero.inputs[0]
    dtypes = {x.inputs[0].dtype.name if x.primitive == Map("cast") else "" for x in (codes, zero) if x.inputs}
    if zero.count != 1 or dtypes not in ({"int8"}, {"uint8"}):
        return None
    return reshape(zero, ()) - (128 if "uint8" in dtypes else 0)


def _shifted(a: Value, s: Value) -> Value:
    """Returns a + s.

    A constant zero point pads the bytes themselves, so the layer before stores bytes and not int32.
    """
    if not s.folded:
        return a + s
    moves = []
    while a.dtype == np.int32:
        moves += [] if isinstance(a.primitive, Map) else [a]
        a = a.inputs[0]
    offset = 128 if a.dtype == np.uint8 else 0
    for move in reversed(moves):
        primitive = move.primitive
        if isinstance(primitive, Pad):
            primitive = replace(primitive, fill=int(evaluate(s)) + offset)
        a = make(primitive, [a], move.shape)
    return cast(a, np.int32) - offset


def _weights_shift(b: Value, axes: Sequence[int]) -> Value | None:
    """Returns the smallest shift that brings each column into the range of a signed byte, or None if one has none."""
    least, most = -128 - reduce("minimum", b, axes), 127 - reduce("maximum", b, axes)
    return apply("minimum", apply("maximum", least, 0), most) if evaluate(least <= most).all() else None


def _words(x: Value) -> Value:
    return make(Words(), [pad(x, [(0, 4 * ceil_div(x.shape[-1], 4) - x.shape[-1])])])


def _channels_in_words(x: Value, groups: Size) -> Value:
    """Packs the channels into words of four bytes, so that each group's channels start a new word."""
    grouped = split_axis(move_axis(x, 1, -1), -1, groups, x.shape[1] // groups)
    return move_axis(merge_axes(_words(grouped), x.rank - 1, x.rank + 1), -1, 1)
