"""The layouts in which MoE and QMoE keep a projection's weights for all their experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.ir.arrays import (
    concat,
    fold_barrier,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    repeat,
    reshape,
    split_axis,
)
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.values import Value, apply, cast, constant, present, reinterpret
from lahar.graphs.operators.microsoft.block_scaled import FP4, FP8, fp4_codes, scaled_by_block
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.packed import unpacked_codes


class Projection(NamedTuple):
    """Each tensor has an axis for the experts, and then one for the columns of the result."""

    weights: Value
    """Floats, or bytes that hold codes along the last axis."""
    bias: Value | None
    scales: Value | None = None
    """One for each block of codes."""
    zeros: Value | None = None
    """One for each block. Without them, integer codes are centred."""
    factors: Value | None = None
    """One for each column, which multiplies its sum."""
    code: int | np.dtype = 0
    """The bits of an integer code, or the type of a float one."""
    accuracy_level: int = 0

    def moved(self, function: Callable[[Value], Value]) -> "Projection":
        """Takes the same experts or columns from each of its tensors."""
        moved: dict[str, Any] = {name: function(x) for name, x in self._asdict().items() if isinstance(x, Value)}
        return self._replace(**moved)

    def columns(self, start: int, count: int, step: int = 1) -> "Projection":
        return self.moved(lambda x: narrow(x, 1, start, count, step))

    def stack(self, depth: int) -> Value:
        """The weights as (experts, depth, columns). Codes stay packed, for the matmul to unpack in its registers."""
        if self.scales is None:
            return move_axis(self.weights, 1, 2)
        experts, columns, blocks = self.scales.shape
        words = fold_barrier(merge_axes(self.weights, 0, 2), self.accuracy_level)
        scales, *zeros = (fold_barrier(merge_axes(x, 0, 2)) for x in present([self.scales, self.zeros]))
        if isinstance(self.code, int):
            codes = unpacked_codes(words, self.code, words.shape[1] * 8 // self.code)
            zeros = zeros or [constant(1 << self.code - 1, np.float32)]
        else:
            codes = fp4_codes(words) if self.code == FP4 else reinterpret(words, self.code)
        floats = scaled_by_block(codes, scales, codes.shape[1] // blocks, *zeros)
        return move_axis(split_axis(narrow(floats, 1, 0, depth), 0, experts, columns), 1, 2)


class Stored(NamedTuple):
    """A projection's inputs as its layer has them, and the sizes that they must have."""

    name: str
    experts: int
    columns: int
    depth: int
    weights: Value
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    global_scales: Value | None = None

    def floats(self) -> Projection:
        """Older exporters wrote the same bytes with the last two sizes exchanged."""
        experts, columns, depth = shape = self[1:4]
        expect(f"{self.name} weights", self.weights, shape, (experts, depth, columns))
        return Projection(reshape(self.weights, shape), self._bias())

    def integers(self, bits: int, block_size: int) -> Projection:
        """Without a `block_size`, the scales' shape tells the blocks."""
        (experts, columns, depth), scales, zeros = self[1:4], self._needed("scales", self.scales), self.zeros
        blocks = int(scales.shape[2]) if scales.rank == 3 else 1
        if not blocks or depth % blocks or (block_size > 0 and blocks > 1 and depth != blocks * block_size):
            raise GraphError(f"its {self.name} has {blocks} blocks of scales, which do not fit rows of {depth} weights")
        expect(f"{self.name} scales", scales, (experts, columns), (experts, columns, blocks))
        by_block = (experts, columns, ceil_div(blocks * bits, 8))
        expect(f"{self.name} zero points", zeros, by_block, *[(experts, ceil_div(columns * bits, 8))] * (blocks == 1))
        scales, words = reshape(scales, (experts, columns, blocks)), self._rows(bits, np.uint8)
        if zeros is not None:
            if zeros.dtype != np.uint8:
                raise GraphError(f"its {self.name} zero points must be uint8, as its weights are")
            zeros = cast(unpacked_codes(zeros, bits, blocks if zeros.rank == 3 else columns), np.float32)
            zeros = reshape(zeros, scales.shape)
        if bits == 3:  # Codes that straddle bytes are slow to unpack, so each gets four bits.
            words, bits, zeros = _widened_to_nibbles(words), 4, None if zeros is None else zeros + 4
        return Projection(words, self._bias(), scales, zeros, code=bits)

    def fp4(self, block_size: int) -> Projection:
        """The layer packs two columns into a byte, and a kernel wants two neighbours in a row there."""
        (experts, columns, depth), scales = self[1:4], self._needed("scales", self.scales)
        if depth % block_size or columns % 2 or self.weights.dtype != np.uint8:
            raise GraphError(f"its {self.name} must be uint8, with an even width and whole blocks of {block_size}")
        expect(f"{self.name} weights", self.weights, (experts, depth, columns // 2))
        expect(f"{self.name} scales", scales, (experts, columns, depth // block_size))
        even, odd = (narrow(insert_axis(self.weights, 3), 1, start, depth // 2, 2) for start in range(2))
        pairs = [(even & 15) | apply("shift_left", odd, 4), apply("shift_right", even, 4) | (odd & 0xF0)]
        words = move_axis(merge_axes(concat(pairs, 3), 2, 4), 1, 2)
        return Projection(words, self._bias(), scales, factors=self._factors(), code=FP4)

    def fp8(self, block_size: int) -> Projection:
        """A `block_size` gives each square of weights a scale. Without one, each expert has a single scale."""
        (experts, columns, depth), words = self[1:4], reinterpret(self._rows(8, FP8), np.uint8)
        if block_size <= 0:
            return Projection(words, self._bias(), insert_axis(self._factors(), 2), code=FP8)
        scales, blocks = self._needed("scales", self.scales), ceil_div(depth, block_size)
        expect(f"{self.name} scales", scales, (experts, ceil_div(columns, block_size), blocks))
        scales = narrow(repeat(cast(scales, np.float32), 1, block_size), 1, 0, columns)
        return Projection(pad(words, [(0, -depth % block_size)]), self._bias(), scales, code=FP8)

    def _rows(self, bits: int, dtype: type | np.dtype) -> Value:
        experts, columns, depth = self[1:4]
        if depth * bits % 8 or self.weights.dtype != dtype:
            raise GraphError(f"its {self.name} weights must be {np.dtype(dtype)}, and a row must fill whole bytes")
        if depth != columns and self.weights.shape == (experts, depth, columns * bits // 8):
            raise UnsupportedError(
                f"its {self.name} weights have the shape of those that are prepacked for CUDA. Export it for the CPU"
            )
        expect(f"{self.name} weights", self.weights, (experts, columns, depth * bits // 8))
        return self.weights

    def _bias(self) -> Value | None:
        expect(f"{self.name} bias", self.bias, (self.experts, self.columns))
        return None if self.bias is None else cast(self.bias, np.float32)

    def _factors(self) -> Value:
        expect(f"{self.name} global scale", self.global_scales, [self.experts])
        return repeat(insert_axis(self._needed("global scale", self.global_scales), 1), 1, self.columns)

    def _needed(self, what: str, x: Value | None) -> Value:
        if x is None:
            raise GraphError(f"its quant_type needs the {self.name} {what}")
        return x


def _widened_to_nibbles(words: Value) -> Value:
    """From three bytes for every eight codes to four. Each code grows by 4, so that the centre is 8."""
    triples = cast(split_axis(words, 2, words.shape[2] // 3, 3), np.uint32)
    low, middle, high = (narrow(triples, 3, place, 1) for place in range(3))
    pairs = apply("shift_right", low + middle * 256 + high * 65536, constant([0, 6, 12, 18], np.uint32))
    return merge_axes(cast((pairs & 7) + (pairs & 0o70) * 2 + 0x44, np.uint8), 2, 4)
