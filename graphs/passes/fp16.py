"""fp16 storage: what matmuls and convolutions read is stored as float16, and so are tables of embeddings.

That is nearly all of a model's bytes. Arithmetic stays in float32, and so does whatever no matmul reads: the sums
before a norm, logits and masks, which would not survive the narrow range. So do outputs, and the matmuls behind
quantised operators, whose sums must be exact.
"""

from collections.abc import Sequence

import numpy as np

from lahar.graphs.ir.arrays import copy, fold_barrier
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import (
    Attention,
    Copy,
    Gather,
    IndexedWeights,
    Input,
    Map,
    MatMul,
    Pad,
    PoolRows,
    View,
    slides,
)
from lahar.graphs.ir.steps import is_free, is_view
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, cast, make, toposort, within_layer
from lahar.graphs.passes.matmul import is_dequantized
from lahar.graphs.passes.rewrite import SortedResults

SHALLOW = 4
"""A matmul with a shorter sum is arithmetic on coordinates, as for rotary angles, and stays in float32."""

SMALL_TABLE = 4096


def to_fp16(results: Sequence[Value], target: Target) -> list[Value]:
    if target.precision != "fp16":
        return SortedResults.of(results)
    order = toposort(results, lambda value: value.folded and not is_view(value))
    chosen = set(filter(fits_fp16, _candidates(order) - set(map(_stored_source, results))))
    new: dict[Value, Value] = {}
    for old in order:
        with within_layer(old.layer):
            inputs = tuple(new[x] for x in old.inputs) if is_view(old) or not old.folded else old.inputs
            value = old if inputs == old.inputs else make(old.primitive, inputs, old.shape, old.dtype)
            new[old] = cast(fold_barrier(_as_fp16(value)), np.float32) if old in chosen else value
    return [new[value] for value in results]


def _candidates(order: Sequence[Value]) -> set[Value]:
    """Returns the stored values to halve. A value with other readers is halved only if a matmul reads all of it."""
    integral = {_stored_source(x.inputs[0]) for x in order if x.primitive == Map("cast") and x.dtype.kind in "iu"}
    worth_halving = {value: () if value in integral else _inputs_worth_halving(value) for value in order}
    read_otherwise = {
        _stored_source(x)
        for value in order
        if _stored_source(value) is value
        for x in value.inputs
        if x not in worth_halving[value]
    }
    return {
        _stored_source(x)
        for inputs in worth_halving.values()
        for x in inputs
        if _stored_source(x) not in read_otherwise or _shows_all(x)
    }


def _inputs_worth_halving(value: Value) -> Sequence[Value]:
    """Returns the inputs whose bytes set a value's time: a matmul's sides, a large table, or a depthwise image."""
    match value.primitive:
        case MatMul() if isinstance(depth := value.inputs[0].shape[-1], int) and depth < SHALLOW:
            return ()
        case MatMul() | Attention():
            left, right = value.inputs
            # A KV cache that is fed is read once, so converting it would only add a pass over it.
            fed = (right.rank > 3 and isinstance(_stored_source(right).primitive, Input)) or _reads_pool(right)
            lefts = [left] if isinstance(value.primitive, MatMul) else []  # Attention's logits stay in float32.
            return lefts if fed else [*lefts, right]
        case Gather(0) if (table := value.inputs[0]).folded and table.rank > 1 and table.count >= SMALL_TABLE:
            return [table]
        case Map("multiply") if slides(value.inputs[0]) and value.inputs[1].folded:  # A depthwise convolution.
            return value.inputs[:1]
    return ()


def _stored_source(value: Value) -> Value:
    """Returns the stored value beneath any views and pads, or the stack behind indexed weights."""
    while is_view(value) or (isinstance(value.primitive, Pad | IndexedWeights) and not value.folded):
        value = value.inputs[0]
    return value


def is_widened(value: Value) -> bool:
    """Whether a value is fp16 that has been cast to float32, beneath any views and pads."""
    return is_free(_stored_source(value))


def _reads_pool(value: Value, depth: int = 2) -> bool:
    """Whether a value is a state's rows, perhaps scaled or masked."""
    if isinstance((base := _stored_source(value)).primitive, Map) and depth:
        return any(_reads_pool(x, depth - 1) for x in base.inputs)
    return isinstance(base.primitive, PoolRows)


def _shows_all(value: Value) -> bool:
    """Whether a value shows every element of its stored source, with no slice in between."""
    if _stored_source(value) is value:
        return True
    if isinstance(view := value.primitive, View) and not slides(value):
        shown = {(walk.axis, size) for walk, size in zip(view.walks, value.shape, strict=True) if walk}
        if any(size != 1 and (axis, size) not in shown for axis, size in enumerate(value.inputs[0].shape)):
            return False
    return _shows_all(value.inputs[0])


def fits_fp16(value: Value) -> bool:
    if value.dtype != np.float32 or value.count == 1 or is_dequantized(value):
        return False
    return not value.folded or _is_in_range(value)


@assumable
def _is_in_range(weights: Array) -> bool:
    return bool(2.0**-10 <= max(weights.max(initial=0), -weights.min(initial=0)) <= np.finfo(np.float16).max)


def _as_fp16(value: Value) -> Value:
    return copy(cast(value.inputs[0], np.float16)) if isinstance(value.primitive, Copy) else cast(value, np.float16)
