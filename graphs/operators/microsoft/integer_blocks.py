"""Weights in blocks of integers of 2 to 8 bits, each block with its scale: as a matmul's, and as a table."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    axis_of,
    fold_barrier,
    gather,
    matmul,
    move_axis,
    narrow,
    reshape,
    transpose,
)
from lahar.graphs.ir.dtypes import NARROW, limits, wide_type
from lahar.graphs.ir.sizes import Size, ceil_div, product, replaced
from lahar.graphs.ir.values import Value, cast, constant, where
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft.block_scaled import scaled_by_block
from lahar.graphs.operators.microsoft.domain import microsoft, wide_sum
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.packed import in_groups, joined_digits, unpacked_codes
from lahar.graphs.operators.reductions import widened


def _zero_points(zero: Value | None, bits: int, blocks: Size) -> Value:
    if zero is None:
        return constant(1 << bits - 1, np.float32)
    return cast(zero if zero.dtype.kind == "f" else unpacked_codes(zero, bits, blocks), np.float32)


def _unpacked(words: Value, scales: Value, zero: Value, bits: int, block: int, count: Size) -> Value:
    """Floats from codes in blocks along the last axis."""
    return scaled_by_block(unpacked_codes(words, bits, count), scales, block, zero)


def _expect_rows(name: str, x: Value, rows: int, *row: Size) -> None:
    """Quantisers have written these with all their axes, with a flat row for each column of the result, and flat."""
    expect(name, x, (rows, *row), (rows, product(row)), [rows * product(row)])


@microsoft("MatMulNBits", only={"weight_prepacked": 0}, choices={"bits": range(2, 9)})
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zero: Value | None = None,
    indices: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """The weights stay packed, and are dequantised in each run: in the matmul's registers, where that pays.

    `indices`, which is `g_idx` in onnxruntime, names the block whose scale each row of the weights takes, as GPTQ's
    reordering leaves them.
    """
    if min(K, N, block_size) < 1 or block_size * bits % 8:
        raise GraphError("its K, N and block_size must be positive, and a block must fill whole bytes")
    blocks = ceil_div(K, block_size)
    _expect_rows("packed weights", packed, N, blocks, block_size * bits // 8)
    _expect_rows("scales", scales, N, blocks)
    if zero is not None:
        _expect_rows("zero points", zero, N, blocks if zero.dtype.kind == "f" else ceil_div(blocks * bits, 8))
    expect("g_idx", indices, [K], [blocks * block_size])
    expect("bias", bias, [N])
    own = None if indices is None else checked(narrow(indices, 0, 0, K), blocks, from_end=False)
    rows = widened(a)  # The check at load usually ends here, with the weights checked and not yet unpacked.
    words = fold_barrier(reshape(packed, (N, packed.count // N)), accuracy_level)
    scales = fold_barrier(reshape(scales, (N, blocks)))
    zero = _zero_points(None if zero is None else fold_barrier(reshape(zero, (N, zero.count // N))), bits, blocks)
    if own is None:
        weights = narrow(_unpacked(words, scales, zero, bits, block_size, blocks * block_size), 1, 0, K)
    else:
        centred = cast(unpacked_codes(words, bits, K), np.float32) - (gather(zero, own, 1) if zero.rank else zero)
        weights = centred * cast(gather(scales, own, 1), np.float32)
    return cast(wide_sum(matmul(rows, transpose(weights, (1, 0))), bias), a.dtype)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Data of uint8 is packed along its last axis. Narrow data has a code in each element, and no offset by default.

    A `block_size` of 0 makes the whole axis one block. Scales and zero points broadcast along the other axes.
    """
    axis, along, last = axis_of(data.rank, gather_axis), axis_of(data.rank, quantize_axis), data.rank - 1
    is_packed, is_float = data.dtype not in NARROW, wide_type(data.dtype).kind == "f"
    if is_packed and (along != last or axis == last or bits not in (2, 4, 8)):
        raise GraphError(
            "data of uint8 must have blocks of 2, 4 or 8 bits along the last axis, and be gathered along another"
        )
    if block_size < 0 or (is_float and zero is not None):
        raise GraphError("its block_size cannot be negative, and data of floats cannot have zero points")
    count = data.shape[along] * (8 // bits if is_packed else 1)
    block = block_size or max(int(count), 1)
    blocks = ceil_div(count, block)
    expect("scales", scales, [blocks if other == along else None for other in range(data.rank)])
    expect("zero points", zero, replaced(scales.shape, along, ceil_div(blocks * bits, 8) if is_packed else blocks))
    expect_broadcast("scales", scales, replaced(data.shape, along, blocks))

    size = data.shape[axis]
    exists = (indices >= -size) & (indices < size)  # Any other index gives zeros.
    rows = where(exists, where(indices < 0, indices + size, indices), 0)
    exists = reshape(exists, (*exists.shape, *[1] * (last - axis)))
    if axis == along:
        codes = cast(gather(data, rows, axis), np.float32)
        codes = codes if zero is None else codes - cast(gather(zero, rows / block, axis), np.float32)
        return cast(where(exists, codes * cast(gather(scales, rows / block, axis), np.float32), 0), scales.dtype)

    def picked(x: Value) -> Value:
        """With the blocks' axis last. Indices are clamped, so an axis of size 1 gives its one slice for each."""
        return gather(move_axis(x, along, -1), rows, axis - (along < axis))

    if is_float:
        floats = scaled_by_block(picked(data), picked(scales), block)
    elif is_packed:
        centres = _zero_points(None if zero is None else picked(zero), bits, blocks)
        floats = _unpacked(picked(data), picked(scales), centres, bits, block, count)
    else:  # Narrow integers are packed here, so that they stay in their own bits on the device.
        bits, lowest = limits(data.dtype).bits, int(limits(data.dtype).min)
        codes = in_groups(cast(move_axis(data, along, -1), np.int32) - lowest, 8 // bits)
        words = move_axis(cast(joined_digits(codes, 1 << bits, "i4"), np.uint8), -1, along)
        centres = (constant(0, "f4") if zero is None else cast(picked(zero), np.float32)) - lowest
        floats = _unpacked(picked(words), picked(scales), centres, bits, block, count)
    return cast(where(exists, move_axis(floats, -1, along + (indices.rank - 1) * (along > axis)), 0), scales.dtype)
