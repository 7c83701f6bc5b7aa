"""Operators that rearrange elements, or make them from sizes."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import axis_of, narrow, reshape
from lahar.graphs.ir.constants import known, known_integers
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Map
from lahar.graphs.ir.sizes import Shape, Size, ceil_div, equal, product, replaced
from lahar.graphs.ir.values import (
    Value,
    apply,
    broadcast,
    broadcast_shapes,
    cast,
    constant,
    describe,
    evaluate,
    size_data,
)
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.float_sizes import symbolic_ratios, symbolic_sizes
from lahar.graphs.operators.operands import distinct_axes, expect, expect_single
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator


def as_shape(sizes: Sequence[Size]) -> Shape:
    if any(size < 0 for size in sizes):
        raise GraphError(f"{describe(tuple(sizes))} is not a shape")
    return tuple(sizes)


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = x.shape[start:end]
    return size_data(sizes, (len(sizes),))


@operator("Size")
def size_of(x: Value) -> Value:
    return size_data([x.count], ())


@operator("Reshape")
def reshape_to(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = symbolic_sizes(shape)
    if sizes.count(-1) > 1:
        raise GraphError("only one of its sizes can be -1")
    for axis, size in enumerate(sizes[: x.rank]):
        if not allowzero and size != x.shape[axis] and equal(size, 0):
            sizes[axis] = x.shape[axis]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = x.count // product(replaced(tuple(sizes), axis))
    return reshape(x, as_shape(sizes))


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else axis_of(x.rank, axis)
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Value | Sequence[int] | None = None) -> Value:
    if axes is None:
        return reshape(x, (size for size in x.shape if not equal(size, 1)))
    dropped = [axis_of(x.rank, axis) for axis in known_integers(axes)]
    if not all(equal(x.shape[axis], 1) for axis in dropped):
        raise GraphError(f"axes {dropped} of {describe(x.shape)} are not all of size 1")
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Value | Sequence[int]) -> Value:
    added, shape = known_integers(axes), list(x.shape)
    for axis in sorted(distinct_axes(x.rank + len(added), added)):
        shape.insert(axis, 1)
    return reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return arrays.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return broadcast(x, broadcast_shapes(x.shape, as_shape(symbolic_sizes(shape))))


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(as_shape(symbolic_sizes(repeats)), x.shape, strict=True))
    spaced = reshape(x, (n for size in x.shape for n in (1, size)))
    return reshape(broadcast(spaced, tuple(n for pair in pairs for n in pair)), map(product, pairs))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return arrays.concat(parts, axis)


@operator("Split")
def split(
    x: Value, split: Value | Sequence[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Value]:
    axis = axis_of(x.rank, axis)
    size, share = x.shape[axis], ceil_div(x.shape[axis], outputs)
    given = [] if split is None else symbolic_sizes(split)
    lengths = given or [share] * (outputs - 1) + [size - share * (outputs - 1)]
    if len(lengths) != outputs or num_outputs not in (0, outputs):
        raise GraphError(f"it has {outputs} outputs, but splits into {num_outputs or len(lengths)} parts")
    if not equal(sum(as_shape(lengths)), size):
        raise GraphError(f"lengths {describe(tuple(lengths))} do not add up to axis {axis} of {describe(x.shape)}")
    return [narrow(x, axis, *part) for part in zip(accumulate(lengths, initial=0), lengths, strict=False)]


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = constant(np.float32(0) if value is None else value.reshape(()))
    return broadcast(fill, as_shape(symbolic_sizes(shape)))


def _as_integer(x: Value) -> Value | None:
    """The integer that a float is known to be. Exporters often count up to a size in floats."""
    if x.primitive == Map("cast") and x.inputs[0].dtype.kind == "i":
        return x.inputs[0]
    return cast(x, np.int64) if x.dtype.kind != "f" or (x.folded and evaluate(x).item().is_integer()) else None


def _float_count(start: Value, limit: Value, delta: Value) -> Size:
    """The length of a range of floats, which onnxruntime works out in float64."""
    first, last, step = (cast(reshape(x, ()), np.float64) for x in (start, limit, delta))
    if ratios := symbolic_ratios(apply("ceil", (last - first) / step)):
        return ratios[0].floor()
    length: float = (known(limit).item() - known(start).item()) / known(delta).item()
    if not math.isfinite(length):
        raise GraphError("its start, limit and delta must be finite")
    return math.ceil(length)


@operator("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    for name, x in {"start": start, "limit": limit, "delta": delta}.items():
        expect_single(name, x)
    count: Size
    match [_as_integer(x) for x in (start, limit, delta)]:
        case [Value() as first, Value() as last, Value() as by]:
            span, (step,) = symbolic_sizes(last)[0] - symbolic_sizes(first)[0], known_integers(by)
            if not step:
                raise GraphError("its delta cannot be 0")
            count = ceil_div(span, step) if step > 0 else ceil_div(-span, -step)
        case _:
            count = _float_count(start, limit, delta)
    origin, stride = (widened(reshape(x, ())) for x in (start, delta))
    return cast(cast(arrays.arange(max(count, 0)), origin.dtype) * stride + origin, start.dtype)


@operator("EyeLike")
def eye_like(like: Value, *, dtype: int = 0, k: int = 0) -> Value:
    expect("input", like, (None, None))
    diagonal = apply("equal", arrays.arange(like.shape[1], 2, 1) - arrays.arange(like.shape[0], 2, 0), k)
    return cast(diagonal, onnx_dtype(dtype) if dtype else like.dtype)


@operator("MoveAxis", domain="lahar", since=1)
def move_axis(x: Value, *, source: int, destination: int) -> Value:
    """As NumPy's moveaxis."""
    return arrays.move_axis(x, source, destination)
