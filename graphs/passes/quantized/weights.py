"""Keeps quantised and narrow weights in their own bits, where folding would make float32 of them.

DequantizeLinear of a constant is a constant, and so is a Cast of one from bfloat16. Before a matmul or a gather, it is
put into MatMulNBits's form instead: codes with a row for each column of the matmul, which the kernel unpacks in
registers, and a scale and a zero point for each block of a row. A scale for a whole column is applied once, to the sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.arrays import (
    copy,
    fold_barrier,
    full,
    gather,
    insert_axis,
    merge_axes,
    move_axis,
    pick,
    reduce,
    reshape,
    split_axis,
)
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.dtypes import NARROW, Array, DType, limits, storage_type, wide_type
from lahar.graphs.ir.primitives import Bits, Gather, Map, MatMul
from lahar.graphs.ir.steps import is_view
from lahar.graphs.ir.values import Value, cast, make, reinterpret
from lahar.graphs.operators.packed import packed_codes
from lahar.graphs.passes.matmul import matrices_of, with_matrices
from lahar.graphs.passes.quantized.integer_matmul import byte_range
from lahar.graphs.passes.rewrite import Context

SMALL = 4096
"""Weights of fewer elements are not worth the unpacking."""

F32 = np.dtype(np.float32)

BLOCKS = 256, 128, 64, 32, 16

Load = Callable[[Value], Value]
"""A function that takes a constant with a row for each row of the weights, and gives the wanted rows, unfolded."""


class Quantized(NamedTuple):
    """Weights as `codes * scales`, both in the weights' shape. The codes are a narrow float, or integers in float32."""

    codes: Value
    scales: Value
    working: DType = F32
    """The float type to which the graph rounds the product."""


def keep_quantized(value: Value, context: Context) -> Value | None:
    if not context.target.runs_kernels or not value.inputs:
        return None
    if value.primitive == Gather(0):
        return _gathered(*value.inputs)
    return _multiplied(*value.inputs) if value.primitive == MatMul() and value.dtype == np.float32 else None


def is_quantized(weights: Value) -> bool:
    return weights.count >= SMALL and as_quantized(weights) is not None


def _multiplied(a: Value, right: Value) -> Value | None:
    b = matrices_of(right)
    if not b.folded or (b is right and b.shape[-2] * b.shape[-1] != b.count) or not is_quantized(b):
        return None
    found, (*batch, depth, columns) = as_quantized(b), b.shape
    assert found
    codes, scales = (reshape(move_axis(x, -1, -2), (b.count // depth, depth)) for x in found[:2])
    if not (unpacked := _unpacked(codes, scales, fold_barrier)):
        return None
    blocks, scales = unpacked

    def times(weights: Value) -> Value:
        matrices = move_axis(split_axis(merge_axes(weights, 1, 3), 0, *batch, columns), -1, -2)
        return make(MatMul(), [a, with_matrices(right, matrices)])

    if found.working == F32 and _are_ones(scales):
        return times(blocks)
    by_column = b is right and blocks.shape[2] == depth and found.working == F32
    if by_column and _may_scale_the_sum(scales):
        return times(blocks) * pick(scales, 1, 0)
    return times(cast(cast(blocks * insert_axis(fold_barrier(scales), 2), found.working), np.float32))


@assumable
def _are_ones(scales: Array) -> bool:
    return bool((scales == 1).all())


@assumable
def _may_scale_the_sum(scales: Array) -> bool:
    return bool(2.0**-40 < abs(scales).min() <= abs(scales).max() <= 1)


def _gathered(table: Value, indices: Value) -> Value | None:
    if not (table.folded and table.rank == 2 and table.count >= SMALL and wide_type(table.dtype).kind == "f"):
        return None
    if not (found := as_quantized(table)):
        return None
    if table.dtype.itemsize <= (found.codes.dtype.itemsize if found.codes.dtype in NARROW else 1):
        return None

    def load(constant: Value) -> Value:
        return gather(constant, reshape(indices, [indices.count]), 0)

    if not (unpacked := _unpacked(found.codes, found.scales, load)):
        return None
    rows = cast(unpacked[0] * insert_axis(load(unpacked[1]), 2), found.working)
    return reshape(cast(rows, table.dtype), (*indices.shape, table.shape[1]))


def as_quantized(x: Value, depth: int = 12) -> Quantized | None:
    """Takes constant weights apart into codes and scales. Returns None if they are neither quantised nor narrow."""
    if byte_range(x):
        return Quantized(cast(x, np.float32), full(x.shape, 1, np.float32))
    if wide_type(x.dtype).kind != "f":
        return None
    steps = depth and (is_view(x) or x.primitive in (Map("multiply"), Map("cast")))
    if not (steps and (inner := as_quantized(x.inputs[0], depth - 1))):
        return Quantized(x, full(x.shape, 1, np.float32)) if x.dtype in NARROW else None
    if is_view(x):
        codes, scales = (make(x.primitive, [part], x.shape) for part in inner[:2])
        return Quantized(codes, scales, inner.working)
    if x.primitive == Map("cast") and x.dtype.itemsize >= 4:
        return inner
    if x.primitive == Map("cast") and x.dtype.itemsize == 2 and inner.working in (F32, x.dtype):
        return inner._replace(working=x.dtype)
    if x.dtype == np.float32 and inner.working == F32:
        return inner._replace(scales=inner.scales * x.inputs[1])
    return Quantized(x, full(x.shape, 1, np.float32)) if x.dtype in NARROW else None


def _unpacked(codes: Value, scales: Value, load: Load) -> tuple[Value, Value] | None:
    """Returns the codes as float32 (rows, blocks, block), loaded from the fewest bits, and each block's scale."""
    if scales.shape[1] % 4 or not (block := _block_size(scales)):
        return None
    floats = _from_floats(codes, block, load) if codes.dtype in NARROW else _from_integers(codes, block, load)
    return None if floats is None else (floats, copy(pick(_in_blocks(scales, block), 2, 0)))


@assumable
def _block_size(scales: Array) -> int:
    """Returns the most neighbours in a row that always share a scale, or 0 if no size of block suits."""
    depth = scales.shape[1]
    by_size = ((size, scales.reshape(-1, size)) for size in (depth, *BLOCKS) if depth % size == 0)
    return next((size for size, each in by_size if (each == each[:, :1]).all()), 0)


def _in_blocks(rows: Value, block: int) -> Value:
    return reshape(rows, (rows.shape[0], rows.shape[1] // block, block))


def _through_bytes(codes: Value, bits: int, load: Load) -> Value:
    """Stores whole numbers below 2 ** bits packed, and returns them unpacked again as uint32."""
    return make(Bits(bits), [load(packed_codes(codes, bits))], dtype=np.uint32)


def _from_floats(codes: Value, block: int, load: Load) -> Value:
    bits = reinterpret(codes, storage_type(codes.dtype))
    bits = _through_bytes(bits & 15, 4, load) if limits(codes.dtype).bits == 4 and block % 8 == 0 else load(bits)
    return _in_blocks(cast(reinterpret(cast(bits, storage_type(codes.dtype)), codes.dtype), np.float32), block)


@assumable
def _encoding(blocks: Array) -> tuple[int, int | None]:
    """Returns the fewest bits that hold each block's codes, or 0, and an offset that suits all blocks, or None.

    One offset for all blocks, as signed or unsigned codes have, needs no tensor of zero points.
    """
    low, high = blocks.min(2), blocks.max(2)
    if not (bits := next((n for n in (2, 4, 8) if (high - low).max() < 1 << n and blocks.shape[2] * n % 32 == 0), 0)):
        return 0, None
    return bits, next((x for x in (1 << bits - 1, 0) if -x <= low.min() and high.max() + x < 1 << bits), None)


def _from_integers(codes: Value, block: int, load: Load) -> Value | None:
    blocks = split_axis(codes, 1, codes.shape[1] // block, block)
    (bits, offset), lows = _encoding(blocks), reduce("minimum", blocks, [2])
    if not bits:
        return None
    if offset == 128:
        return cast(_in_blocks(load(cast(codes, np.int8)), block), np.float32)
    unpacked = _through_bytes(merge_axes(blocks - lows if offset is None else blocks + offset, 1, 3), bits, load)
    floats = cast(_in_blocks(unpacked, block), np.float32)
    if offset is None:
        return floats + insert_axis(load(pick(lows, 2, 0)), 2)
    return floats - offset if offset else floats
