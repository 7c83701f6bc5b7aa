"""Inserts copies where needed, so that outputs and what is overwritten in place are stored in row-major order."""

from collections.abc import Sequence
from dataclasses import replace

from lahar.graphs.ir.arrays import copy
from lahar.graphs.ir.primitives import Input, row_major
from lahar.graphs.ir.steps import is_free, rearranges
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, with_inputs, within_layer
from lahar.graphs.passes.rewrite import Context


def prepare_in_place(value: Value, context: Context) -> Value | None:
    """Makes the input that a primitive overwrites a stored value of its own, and not a view or a weight."""
    if (position := value.primitive.overwrites) is None:
        return None
    inputs = list(value.inputs)
    inputs[position] = stored(inputs[position], may_be_fed=True)
    return None if inputs[position] is value.inputs[position] else with_inputs(value, inputs)


def store_results(results: Sequence[Value], target: Target) -> list[Value]:
    """Makes each result a value that a step stores, and whose memory can be read back as it is."""
    return [stored(result, may_be_fed=False) for result in results]


def stored(value: Value, *, may_be_fed: bool) -> Value:
    """Returns a value that is stored with the same elements in row-major order, though perhaps in another shape."""
    base = value
    while rearranges(base) and row_major(base) and row_major(base.inputs[0]):
        base = base.inputs[0]
    if row_major(base) and not (is_free(base) or base.folded) and (may_be_fed or not isinstance(base.primitive, Input)):
        return base
    with within_layer(value.layer):
        return replace(copy(value), recipe=None)
