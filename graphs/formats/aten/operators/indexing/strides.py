"""Operators that walk over a tensor by strides: `as_strided`, `resize` and diagonals.

A graph's tensors have no layout. So a position in memory is translated into the element that PyTorch would keep there.
"""

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import sympy
from torch.fx import Node

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import OUT_OF_RANGE, Places, from_start
from lahar.graphs.formats.aten.registry import aten, lowers, prims
from lahar.graphs.formats.aten.types import Number, number_of
from lahar.graphs.model.builder import Result

_IN_PLACE = re.compile(r".*_|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul)")
"""The names of PyTorch's and of Python's operators that write to their first argument."""


def _strides(x: Tensor) -> list[Number]:
    return list(map(number_of, x.fake.stride()))


def _offset(x: Tensor) -> Number:
    return number_of(x.fake.storage_offset())


def _dense_order(shape: Sequence[Number], strides: Sequence[Number]) -> list[int] | None:
    """The axes from slowest to fastest, if the elements fill their memory with no gap and no overlap."""
    order = [axis for axis, size in enumerate(shape) if size == 1]
    while rest := [axis for axis in range(len(shape)) if axis not in order]:
        step = prod(shape[axis] for axis in order)
        if (axis := next((axis for axis in rest if sympy.expand(strides[axis] - step) == 0), None)) is None:
            return None
        order.insert(0, axis)
    return order


def _positions(b: AtenBuilder, shape: Sequence[Number], strides: Sequence[Number], offset: Number = 0) -> Result:
    positions = b.scalar(offset)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        positions = positions + b.arange(size, len(shape) - 1 - axis) * b.scalar(stride)
    return positions


def _in_memory(b: AtenBuilder, base: Tensor, shape: Sequence[Number], strides: Any, offset: Number) -> Places:
    """The elements of `base` at some positions of its storage. Using a position that it does not own fails."""
    positions = from_start(b, _positions(b, shape, strides, offset - _offset(base)))
    if (order := _dense_order(base.shape, _strides(base))) is not None:
        return Places.flat(b, base, positions, order)
    span = 1 + sum((size - 1) * stride for size, stride in zip(base.shape, _strides(base), strict=True))
    owned = b.reshape(_positions(b, base.shape, _strides(base)), [count := prod(base.shape)])
    elements = b.ScatterElements(b.full([span], OUT_OF_RANGE, "int64"), owned, b.arange(count))
    return Places.flat(b, base, b.Gather(elements, positions))


@lowers(aten.as_strided, aten.as_strided_copy, aten._reshape_alias, aten._reshape_alias_copy, prims.as_strided)
def as_strided(b: AtenBuilder, x: Tensor, shape: Sequence[Number], strides: Any, offset: Number = None) -> Any:
    base, offset = x.base, _offset(x) if offset is None else offset
    if base.dtype != x.dtype:
        raise UnsupportedError("it reads the memory of a tensor of another type")
    old, new = _dense_order(base.shape, _strides(base)), _dense_order(shape, strides)
    if old is not None and new is not None and (offset, prod(shape)) == (_offset(base), prod(base.shape)):
        return b.permute(b.reshape(b.permute(base, old), [shape[n] for n in new]), map(new.index, range(len(new))))
    try:
        return _in_memory(b, base, shape, strides, offset).read()
    except GraphError:
        raise UnsupportedError("it reads memory that its input does not own") from None


@lowers(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(
    b: AtenBuilder, x: Tensor, source: Tensor, shape: Sequence[Number], strides: Any, offset: Number = None
) -> Any:
    """It writes into a copy of the whole storage, of which only the elements of `x` are then seen."""
    base = x.base
    if base.dtype != x.dtype or any(n != 1 and step == 0 for n, step in zip(x.shape, _strides(x), strict=True)):
        raise UnsupportedError("it writes to an expanded tensor, or to the memory of a tensor of another type")
    places = _in_memory(b, base, shape, strides, _offset(x) if offset is None else offset)
    written = Tensor(b, places.write(b.cast(source, x.dtype)).name, base.fake)
    return written if base is x else as_strided(b, written, x.shape, _strides(x), _offset(x))


@lowers(aten.resize.default)
def resize(b: AtenBuilder, x: Tensor, shape: Sequence[Number], *, memory_format: Any = None) -> Any:
    """The memory stays as it is. What is added to its end has no set contents."""
    if x.viewed is not None or (order := _dense_order(x.shape, _strides(x))) is None:
        return as_strided(b, x, shape, _strides(b.result))
    memory = b.reshape(b.permute(x, order), [prod(x.shape)])
    memory = b.Pad(memory, b.sizes([0, sympy.Max(prod(shape) - prod(x.shape), 0)]))
    return b.Gather(memory, _positions(b, shape, _strides(b.result)))


def _diagonal(b: AtenBuilder, x: Tensor, length: Number, offset: Number, dim1: int, dim2: int) -> Places:
    pair, width = [dim1 % x.rank, dim2 % x.rank], x.shape[dim2]
    index = _positions(b, [length], [width + 1], sympy.Max(offset, 0) - sympy.Min(offset, 0) * width)
    return Places(b, x, index, [*(axis for axis in range(x.rank) if axis not in pair), *pair], x.rank - 2, 2)


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(b: AtenBuilder, x: Tensor, offset: Number = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return _diagonal(b, x, b.result.shape[-1], offset, dim1, dim2).read()


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    b: AtenBuilder, x: Tensor, source: Tensor, offset: Number = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    return _diagonal(b, x, source.shape[-1], offset, dim1, dim2).write(b.cast(source, x.dtype))


def reads_storage(node: Node) -> bool:
    """Whether a node's result depends on where in memory its argument's elements are."""
    return "as_strided" in str(node.target)


def check_functionalizable(nodes: Iterable[Node]) -> None:
    """Once PyTorch has taken the writes out of a graph, a tensor that was written through a view has other strides."""
    is_written = False
    for node in nodes:
        if is_written and reads_storage(node):
            raise UnsupportedError("as_strided after a write in place")
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        is_written |= node.op.startswith("call") and bool(
            _IN_PLACE.fullmatch(name) or node.kwargs.keys() & {"out", "inplace"}
        )
