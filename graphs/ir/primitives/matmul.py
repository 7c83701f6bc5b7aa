"""Matmul, and the primitives that are built around one: attention and convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive, Role
from lahar.graphs.ir.primitives.reductions import Softmax
from lahar.graphs.ir.sizes import Shape, Size, Sizes, ceil_div, product


def _multiplied(a: Array, b: Array) -> Array:
    """Returns a @ b. NumPy has no fast integer matmul, so small integers go through float64, where they sum exactly."""
    if a.dtype.kind == "i" and all(x.min(initial=0) > -256 and x.max(initial=0) < 256 for x in (a, b)):
        return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    return np.asarray(a @ b)


@dataclass(frozen=True)
class MatMul(Primitive):
    """A batched GEMM: (*batch, rows, depth) times (*batch, depth, columns). Other libraries call these M, K and N."""

    scores: bool = False
    """Whether this is the QKᵀ of an `Attention`, whose kernel reads the keys in whatever layout they have."""
    packed: bool = False
    """Whether the operands are `Words`, each of which holds four values of k."""
    rounds_weights: bool = False
    """Whether a kernel may round its right side, which is dequantised, to fp16 (passes/quantized/fp16_tiles.py)."""

    role = Role.CORE

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (*inputs[0].shape[:-1], inputs[1].shape[-1])

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        a, b = inputs
        if self.packed:
            a, b = np.ascontiguousarray(a).view(np.int8), np.ascontiguousarray(b.mT).view(np.int8).mT
        return _multiplied(a, b)

    def operations(self, node: Node) -> Size:
        return (8 if self.packed else 2) * node.count * node.inputs[0].shape[-1]

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "sums over the batch" if batch.sources[0] == node.rank - 1 else None


class QuantizingMatMul(MatMul):
    """A matmul that first rounds each `BLOCK` neighbours in a row of its left side to signed bytes with one scale.

    A block's largest magnitude becomes 127. A block with a NaN or an infinity becomes NaN.
    """

    BLOCK = 32
    LEAST = 2.0**-119
    """A block's largest magnitude counts as at least this, so that its scale and the reciprocal are normal floats."""

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        a, b = inputs
        blocks = a.reshape(*a.shape[:-1], a.shape[-1] // self.BLOCK, self.BLOCK)
        largest = abs(blocks).max(-1, keepdims=True, initial=self.LEAST)
        rounded = np.rint(blocks * (127 / largest)) / 127 * largest
        return np.asarray(rounded.reshape(a.shape) @ b)


@dataclass(frozen=True)
class Attention(Primitive):
    """The softmax of logits (*batch, queries, keys), times values (*batch, keys, features)."""

    zero_if_masked: bool
    zeroes_nan: bool = False
    """Whether a row of the softmax that is NaN becomes zeros, as PyTorch exports it."""
    parts: int = 0
    """If not 0, the keys are cut into this many parts of `part_length`, and each part gives a partial result.

    The result then has an axis for the parts before the features, and is not normalised. It has two features more: the
    highest logit, or the lowest float if that is higher, and the sum of the exponentials relative to that logit.
    """

    role = Role.CORE

    @property
    def transcendental(self) -> bool:
        return True

    def part_length(self, keys: Size) -> Size:
        return ceil_div(keys, max(self.parts, 1))

    def shape(self, inputs: Sequence[Node]) -> Shape:
        *rest, features = MatMul().shape(inputs)
        return (*rest, self.parts, features + 2) if self.parts else (*rest, features)

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        logits, values = inputs
        if not self.parts:
            shares = Softmax((-1,), self.zero_if_masked).evaluate(inputs, shape, sizes)
            return np.asarray(np.where(self.zeroes_nan & np.isnan(shares), 0, shares) @ values)
        results, length = [], int(self.part_length(logits.shape[-1]))
        for start in range(0, self.parts * length, length):
            own = logits[..., start : start + length]
            powers = np.exp(own - (top := own.max(-1, keepdims=True, initial=np.finfo(np.float32).min)))
            weighted = np.where(self.zeroes_nan & np.isnan(powers), 0, powers) @ values[..., start : start + length, :]
            results.append(np.concatenate([weighted, top, powers.sum(-1, keepdims=True)], -1))
        return np.stack(results, -2)

    def operations(self, node: Node) -> Size:
        return (2 * node.inputs[1].shape[-1] + 5) * node.inputs[0].count

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "sums over the batch" if batch.sources[0] == node.inputs[0].rank - 1 else None

    def rereads(self, node: Node, position: int) -> bool:
        return position == 1


@dataclass(frozen=True)
class Convolution(Primitive):
    """Convolves padded images (batch, channels, *space) with filters (outputs, channels / groups, *window).

    Only the host evaluates it as it is. For a device, passes/im2col.py makes it a matmul.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    role = Role.CORE

    def shape(self, inputs: Sequence[Node]) -> Shape:
        (batch, _, *space), (outputs, _, *window) = (x.shape for x in inputs)
        axes = zip(space, window, self.strides, self.dilations, strict=True)
        return (batch, outputs, *((n - (taps - 1) * dilation - 1) // stride + 1 for n, taps, stride, dilation in axes))

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        x, filters = inputs
        if 0 in shape:
            return np.empty(shape, x.dtype)
        spans = [(n - 1) * dilation + 1 for n, dilation in zip(filters.shape[2:], self.dilations, strict=True)]
        windows = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        windows = windows[:, :, *(slice(None, None, step) for step in self.strides + self.dilations)]
        windows = np.moveaxis(windows, range(x.ndim, windows.ndim), range(2, x.ndim))
        depth = math.prod(filters.shape[1:])
        patches = windows.reshape(shape[0], self.groups, depth, math.prod(shape[2:]))
        return _multiplied(filters.reshape(self.groups, shape[1] // self.groups, depth), patches).reshape(shape)

    def operations(self, node: Node) -> Size:
        return 2 * node.count * product(node.inputs[1].shape[1:])

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None if batch.sources[0] in (None, 0) and batch.sources[1] is None else "slides along the batch"

    def scratch(self, node: Node) -> Size:
        """Counts the windows too, which NumPy copies out."""
        batch, _, *positions = node.shape
        return (node.count + product([batch, *positions, self.groups, *node.inputs[1].shape[1:]])) * node.dtype.itemsize
