"""Makes one matmul of three that share their left side, as attention's queries, keys and values do.

    (x @ Wq + bq) * s
     x @ Wk               -->     (x @ [Wq Wk Wv] + [bq -0 bv]) * [s 1 1],  and three slices, which cost nothing
     x @ Wv + bv

Two are left alone, since fusion makes twins of a gated unit's. So are more than three: those are the projections of
many layers, whose results would all be alive at once. So are three of which several go on to other elementwise work,
since each such epilogue would become a dispatch of its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from lahar.graphs.ir.arrays import concat, full, matmul, narrow, reshape, transpose
from lahar.graphs.ir.primitives import Map, MatMul, Reshape, View, Walk
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import is_literal, is_view, rearranges, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, broadcast, make, with_inputs, within_layer
from lahar.graphs.passes.fold_scales import channel_vector
from lahar.graphs.passes.fp16 import fits_fp16
from lahar.graphs.passes.matmul import is_dequantized
from lahar.graphs.passes.quantized.weights import is_quantized
from lahar.graphs.passes.rewrite import SortedResults

MOST_WEIGHTS = 1 << 21
"""The most weights in each of the three. A larger matmul hides its dispatch, and would take more room to stream."""

MOST_PACKED_WEIGHTS = 8 * MOST_WEIGHTS
"""The same limit in bytes, for weights of 4 bits."""


class _Projection(NamedTuple):
    """One of the three matmuls, with the bias and the scale that follow it."""

    matmul: Value
    vectors: dict[str, Value]
    """The bias under "add" and the scale under "multiply", each with an element for every column."""
    absorbed: dict[Value, Value]
    """Maps the values that apply the bias and the scale to the values that they apply them to."""
    has_epilogue: bool = False
    """Whether other elementwise work follows, which the matmul's own kernel could have done."""


def merge_matmuls(results: Sequence[Value], target: Target) -> list[Value]:
    results = SortedResults.of(results)
    if not (trios := _trios(results.unfolded, results, target) if target.runs_kernels else {}):
        return results
    absorbed = {old: x for trio in trios.values() for each in trio for old, x in each.absorbed.items()}
    new: dict[Value, Value] = {}
    for value in results.unfolded:
        inputs = [new.get(x, x) for x in value.inputs]
        with within_layer(value.layer):
            if value in trios:
                new |= _merged(inputs[0], trios[value])
            elif value in absorbed:
                new[value] = new[absorbed[value]]
            elif value not in new and inputs != list(value.inputs):
                new[value] = with_inputs(value, inputs)
    return [new.get(x, x) for x in results]


def _trios(order: Sequence[Value], results: Sequence[Value], target: Target) -> dict[Value, list[_Projection]]:
    """Returns the groups of three matmuls that are worth merging, each under its first matmul."""
    readers = defaultdict(list, {x: [x, x] for x in results})  # Nothing may be absorbed past a result.
    siblings, plain = defaultdict(list), MatMul()
    for value in order:
        for x in value.inputs:
            readers[x].append(value)
        if value.rank == 2 and value.primitive == plain and value.dtype.kind == "f":
            siblings[value.inputs[0]].append(value)
    trios = [
        [_projection(x, readers) for x in matmuls]
        for matmuls in siblings.values()
        if len(matmuls) == 3 and _can_merge([x.inputs[1] for x in matmuls], target)
    ]
    return {trio[0].matmul: trio for trio in trios if sum(x.has_epilogue for x in trio) < 2}


def _can_merge(weights: Sequence[Value], target: Target) -> bool:
    if not all(x.folded for x in weights):
        is_packed = all(is_dequantized(x) and 0 < x.count <= MOST_PACKED_WEIGHTS for x in weights)
        return is_packed and _packed_side_by_side(weights) is not None
    if not all(0 < x.count <= MOST_WEIGHTS and not is_quantized(x) for x in weights):
        return False
    return target.precision != "fp16" or len(set(map(fits_fp16, weights))) == 1


def _packed_side_by_side(weights: Sequence[Value]) -> Value | None:
    """Returns one matrix with all the weights' columns, or None unless they are dequantised in the same way."""
    counts = [x.shape[1] for x in weights]

    @cache  # What a format reads twice, as a lookup reads its codes, is stacked once.
    def stacked(*parts: Value) -> Value | None:
        """Stacks the rows of one value from each matrix, or returns None unless the same operations make each row."""
        first, shape = parts[0], (sum(counts), *parts[0].shape[1:])
        if [x.shape[:1] for x in parts] != [(n,) for n in counts] or len({(x.shape[1:], x.dtype) for x in parts}) > 1:
            return None
        if all(x.folded for x in parts):
            is_one_number = all(
                is_literal(x) and x.recipe == without_views(first).recipe for x in map(without_views, parts)
            )
            return broadcast(reshape(without_views(first), ()), shape) if is_one_number else concat(parts, 0)
        moves_rows = isinstance(view := first.primitive, View) and (view.walks[0], *view.starts[:1]) != (Walk(0), 0)
        if moves_rows or any(x.primitive != first.primitive or x.folded for x in parts):
            return None
        inputs = [x for each in zip(*(x.inputs for x in parts), strict=True) if (x := stacked(*each)) is not None]
        return make(first.primitive, inputs, shape, first.dtype) if len(inputs) == len(first.inputs) else None

    rows = stacked(*(transpose(x, (1, 0)) for x in weights))
    return None if rows is None else transpose(rows, (1, 0))


def _projection(value: Value, readers: Mapping[Value, list[Value]]) -> _Projection:
    """Follows a matmul through rearrangements to its bias, and on to a scale, while nothing else reads it."""
    found, columns, in_order = _Projection(value, {}, {}), value.shape[-1], True
    while len(readers[value]) == 1:
        (reader,) = readers[value]
        other = next((x for x in reader.inputs if x is not value), value)
        scale = other.inputs[0] if is_view(other) else other
        takes_bias = reader.primitive == Map("add") and in_order and not found.vectors
        if takes_bias and (bias := channel_vector(other, other.rank - 1)) is not None:
            found.vectors["add"], found.absorbed[reader] = bias, value
        elif reader.primitive == Map("multiply") and is_literal(scale) and "multiply" not in found.vectors:
            found.vectors["multiply"], found.absorbed[reader] = broadcast(reshape(scale, (1,)), (columns,)), value
        elif rearranges(reader):
            in_order = in_order and isinstance(reader.primitive, Reshape) and reader.shape[-1:] == (columns,)
        else:
            return found._replace(has_epilogue=isinstance(reader.primitive, Map))
        value = reader
    return found


def _merged(left: Value, trio: Sequence[_Projection]) -> dict[Value, Value]:
    """Makes the merged matmul, and returns the slice that stands for each of the three.

    A projection with no bias gets -0, and one with no scale gets 1, which change nothing.
    """
    weights = [x.matmul.inputs[1] for x in trio]
    right = concat(weights, 1) if weights[0].folded else _packed_side_by_side(weights)
    assert right is not None
    whole = matmul(left, right)
    for function, identity in {"add": -0.0, "multiply": 1.0}.items():
        if any(function in x.vectors for x in trio):
            vectors = [x.vectors.get(function, full(x.matmul.shape[1:], identity, whole.dtype)) for x in trio]
            whole = apply(function, whole, concat(vectors, 0))
    slices = {}
    start: Size = 0
    for own in (x.matmul for x in trio):
        with within_layer(own.layer):
            slices[own] = narrow(whole, 1, start, own.shape[1])
        start += own.shape[1]
    return slices
