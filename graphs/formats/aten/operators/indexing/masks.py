"""Operators whose data decides how many elements they select or make."""

from math import prod
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import OUT_OF_RANGE
from lahar.graphs.formats.aten.operators.views import sliced
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


@lowers(aten._local_scalar_dense)
def item(b: AtenBuilder, x: Tensor) -> Any:
    return b.reshape(x, ()) if x.rank else x


@lowers(aten.nonzero)
def nonzero(b: AtenBuilder, x: Tensor) -> Any:
    coordinates = b.Transpose(b.NonZero(x))
    return coordinates if x.rank else sliced(b, coordinates, 1, 0, 0)


@lowers(aten.nonzero_static)
def nonzero_static(b: AtenBuilder, x: Tensor, *, size: Number, fill_value: int = -1) -> Any:
    if not x.rank or 0 in x.shape:
        return b.full(b.result.shape, fill_value, np.int64)
    # The nth true element is preceded by as many elements as have a running count of at most n.
    counts = _running_count(b, b.cast(x, bool))
    places = b.Unsqueeze(how_many_up_to(b, b.Min(counts, b.cast(size, np.int32)), size), [1])
    coordinates = b.Mod(places / b.sizes(prod(x.shape[axis + 1 :]) for axis in range(x.rank)), b.sizes(x.shape))
    return b.Where(places < b.scalar(prod(x.shape)), coordinates, fill_value)


@lowers(aten.masked_select)
def masked_select(b: AtenBuilder, x: Tensor, mask: Tensor) -> Any:
    return b.Compress(b.expand(x, mask.shape), b.expand(b.cast(mask, bool), x.shape))


@lowers(aten.masked_scatter)
def masked_scatter(b: AtenBuilder, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """A source with too few elements fails the run. One is put before them, for where no element is true yet."""
    is_set = b.expand(b.cast(mask, bool), b.result.shape)
    elements = b.Pad(b.reshape(source, [prod(source.shape)]), [1, 0])
    return b.Where(is_set, b.Gather(elements, b.reshape(_running_count(b, is_set), b.result.shape)), x)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(b: AtenBuilder, repeats: Tensor, *, output_size: Number = None) -> Any:
    """Each index, as often as it is repeated. A negative count, or a wrong `output_size`, fails the run."""
    counts = b.cast(repeats, np.int64)
    total = b.ReduceSum(counts, keepdims=0)
    size = b.Max(total, 0) if output_size is None else b.scalar(output_size)
    return how_many_up_to(b, b.Where((counts >= 0) & (total == size), b.CumSum(counts, 0), OUT_OF_RANGE), size)


def _running_count(b: AtenBuilder, mask: Any) -> Any:
    return b.CumSum(b.reshape(b.cast(mask, np.int32), [b.Size(mask)]), 0)


def how_many_up_to(b: AtenBuilder, numbers: Any, size: Number) -> Any:
    """For each of 0 to `size - 1`, how many of the numbers are at most that. None may exceed `size`."""
    ones = b.Expand(b.cast(1, np.int32), b.Shape(numbers))
    counts = b.ScatterElements(b.full([b.scalar(size) + 1], 0, np.int32), numbers, ones, reduction="add")
    return b.cast(b.CumSum(sliced(b, counts, 0, 0, -1), 0), np.int64)
