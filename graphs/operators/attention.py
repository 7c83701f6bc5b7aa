"""Attention and its relatives in ONNX's own domain."""

import math
from collections.abc import Sequence

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    concat,
    flip,
    gather,
    insert_axis,
    matmul,
    merge_axes,
    move_axis,
    narrow,
    pad,
    reshape,
    softmax,
    split_axis,
)
from lahar.graphs.ir.constants import fail_if
from lahar.graphs.ir.sizes import Size, equal
from lahar.graphs.ir.values import Operand, Value, apply, cast, constant, describe, present, where
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

LONG_SEQUENCE = 256
"""A causal mask over so many keys is computed where it is used, even at a fixed size. A table would be slower."""


def by_head(x: Value, heads: Size) -> Value:
    """(batch, length, heads * size) as (batch, heads, length, size)."""
    if x.rank != 3 or heads < 1 or not equal(x.shape[2], heads * (x.shape[2] // heads)):
        raise GraphError(f"shape {describe(x.shape)} does not hold a batch of sequences with {int(heads)} heads")
    return move_axis(split_axis(x, 2, heads, x.shape[2] // heads), 2, 1)


def side_by_side(x: Value) -> Value:
    """The inverse of `by_head`."""
    return merge_axes(move_axis(x, 1, 2), 2, 4)


def _grouped(a: Value, b: Value) -> Value:
    """a @ b, where neighbouring heads of a share one head of b."""
    grouped = reshape(a, (a.shape[0], b.shape[1], a.shape[1] // b.shape[1] * a.shape[2], a.shape[3]))
    return reshape(matmul(grouped, b), (*a.shape[:3], b.shape[3]))


def with_spare_row(x: Value) -> Value:
    """Keys or values with their last row repeated. Of a state's cache, only the list of rows gets longer."""
    return gather(x, arange(x.shape[2] + 1), 2)


def attend(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None,
    softcap: float = 0,
    biases: Sequence[Value | None] = (),
    visible: Sequence[Value] = (),
    sink: Value | None = None,
) -> list[Value]:
    """The result, by head, and the scores after each step: scaled, capped, masked and normalised.

    A query with no `visible` key gives zeros. `sink` is one more score in each head's softmax, which has no value. It
    takes the place of the last key, which `with_spare_row` adds. So the softmax stays plain, and fuses into attention.
    """
    expect("queries", q, [None] * 4)
    expect("keys", k, (q.shape[0], None, None, q.shape[3]))
    expect("values", v, (*k.shape[:3], None))
    for mask in present([*biases, *visible]):
        expect_broadcast("mask or bias", mask, (*q.shape[:3], k.shape[2]))
    scale = 1 / math.sqrt(int(q.shape[3])) if scale is None else scale
    scaled = _grouped(widened(q), move_axis(widened(k), 2, 3)) * scale
    masked = capped = softcap * apply("tanh", scaled / softcap) if softcap > 0 else scaled
    for bias in present(biases):
        masked += cast(bias, scaled.dtype)
    for condition in visible:
        masked = where(condition, masked, -math.inf)
    if sink is not None:
        is_key = arange(k.shape[2]) < k.shape[2] - 1
        masked = where(is_key, masked, reshape(cast(sink, masked.dtype), (q.shape[1], 1, 1)))
        v = where(insert_axis(is_key, 1), v, 0)
    shares = softmax(masked, [3], zero_if_masked=True)
    return [cast(x, q.dtype) for x in (_grouped(shares, cast(v, shares.dtype)), scaled, capped, masked, shares)]


@operator("Attention", since=23, choices={"qk_matmul_output_mode": range(4)})
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Value]:
    if (past_key is None) != (past_value is None):
        raise GraphError("it needs both a past key and a past value, or neither")
    packed = q.rank == 3
    if packed:
        q, k, v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    offset: Operand = past_key.shape[2] if past_key is not None else 0
    if past_key is not None and past_value is not None:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    fold = not isinstance(k.shape[2], int) or k.shape[2] < LONG_SEQUENCE
    keys, visible, bias = arange(k.shape[2], 4, 3, fold=fold), [], None
    if lengths is not None:
        expect("lengths", lengths, q.shape[:1])
        fail_if((lengths < 0) | (lengths > k.shape[2]), "a sequence's length is out of range")
        ends = reshape(cast(lengths, np.int32), (*lengths.shape, 1, 1, 1))
        visible.append(keys < ends)
        offset = offset if past_key is not None else ends - q.shape[2]
    own = arange(q.shape[2], 4, 2, fold=fold) + offset
    visible += [keys <= own] * is_causal + [keys - own <= right_window_size] * (right_window_size >= 0)
    visible += [own - keys <= left_window_size] * (left_window_size >= 0)
    if mask is not None:
        mask = cast(mask, widened(q).dtype) if mask.dtype.kind in "iu" else mask
        if mask.shape[-1] < k.shape[2]:
            mask = pad(mask, [(0, k.shape[2] - mask.shape[-1])], False if mask.dtype == bool else -math.inf)
        visible, bias = ([*visible, mask], None) if mask.dtype == bool else (visible, mask)
    result, *scores = attend(q, k, v, scale=scale, softcap=softcap, biases=[bias], visible=visible)
    return [side_by_side(result) if packed else result, k, v, scores[qk_matmul_output_mode]]


def rotate(x: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """The rotary embedding: rotates the first pairs of the last axis, one pair for each angle."""
    half, size = cosines.shape[-1], x.shape[-1]
    axis = -1 if interleaved else -2  # Of a pair's two halves.
    pairs = split_axis(narrow(widened(x), -1, 0, 2 * half), -1, *((half, 2) if interleaved else (2, half)))
    signs = constant([-1, 1] if interleaved else [[-1], [1]], pairs.dtype)
    cosines, sines = insert_axis(widened(cosines), axis), insert_axis(widened(sines), axis) * signs
    turned = merge_axes(pairs * cosines + flip(pairs, axis) * sines, x.rank - 1, x.rank + 1)
    return concat([cast(turned, x.dtype), narrow(x, -1, 2 * half, size - 2 * half)], -1)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    expect("cosines", cosines, [None] * (3 if position_ids is None else 2))
    expect("sines", sines, cosines.shape)
    heads, angles = by_head(x, num_heads) if x.rank == 3 else x, [cosines, sines]
    expect("input", heads, [None] * 4)
    if position_ids is not None:
        positions = checked(position_ids, cosines.shape[0], from_end=False)
        angles = [gather(table, positions, 0) for table in angles]
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if half > cosines.shape[-1]:
        raise GraphError("its caches have too few angles")
    if not 0 <= rotary_embedding_dim <= heads.shape[3] or (rotary_embedding_dim or heads.shape[3]) % 2:
        raise GraphError(f"the part that it rotates must have an even size, and fit heads {describe(heads.shape)}")
    cosines, sines = (insert_axis(narrow(table, -1, 0, half), 1) for table in angles)
    expect_broadcast("angles", cosines, (*heads.shape[:3], half))
    result = rotate(heads, cosines, sines, interleaved)
    return side_by_side(result) if x.rank == 3 else result
