"""Proves that the rows of a batch do not affect one another, by following the batch's axis through every value.

A name on an axis proves nothing. Each primitive says whether it mixes rows, and one that does not say is taken to.
"""

from dataclasses import dataclass

from lahar.graphs.ir.constants import RANDOM
from lahar.graphs.ir.primitives import (
    Batch,
)
from lahar.graphs.ir.sizes import Expression
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.tracing.traces import Trace


@dataclass(frozen=True)
class BatchAxes:
    """The axis that has the rows, in each input and output. An input that is not listed is the same for all rows."""

    inputs: dict[str, int]
    outputs: dict[str, int]


class _Dependent(Exception):
    """One row of the batch may affect another. The message ends a sentence that names the layer."""


def batch_axes(trace: Trace) -> BatchAxes | str:
    """Returns the axes that carry the batch, or the reason why the trace cannot be batched.

    The batch is the first free axis of the first input.
    """
    if not trace.is_whole:
        return "it runs in stages, or has sequences or optionals"
    if RANDOM in trace.supplied:
        return "it draws random numbers"
    first = next(iter(trace.inputs.values()), None)
    batch = None if first is None else next((size for size in first.shape if isinstance(size, Expression)), None)
    if batch is None:
        return "its first input has no free axis"
    axes: dict[Value, int | None] = {}
    results = [*trace.inputs.values(), *trace.outputs.values()]
    for value in toposort(results, lambda value: value.folded):
        try:
            axes[value] = None if value.folded else _follow(value, batch, [axes[x] for x in value.inputs])
        except _Dependent as reason:
            return f"layer {value.layer!r} {reason}"
    for name, value in trace.outputs.items():
        if (axis := axes[value]) is None or value.shape[axis] != batch:
            return f"output {name!r} has no axis with one entry for each row"

    def axes_of(values: dict[str, Value]) -> dict[str, int]:
        return {name: axis for name, x in values.items() if (axis := axes[x]) is not None}

    return BatchAxes(axes_of(trace.inputs), axes_of(trace.outputs))


def _follow(value: Value, size: Expression, sources: list[int | None]) -> int | None:
    """Returns the value's batch axis, if it has one. Raises `_Dependent` if its rows do not stay independent."""
    batch = Batch(size, None, sources)
    found = [axis for axis, extent in enumerate(value.shape) if batch.affects(extent)]
    if len(found) > 1:
        raise _Dependent("has two axes that grow with the batch")
    axis = found[0] if found else None
    if axis is not None and batch.affects(value.shape[axis] // size):
        raise _Dependent("has an axis that is no multiple of the batch")
    if reason := value.primitive.mixes_rows(value, batch._replace(axis=axis)):
        raise _Dependent(reason)
    return axis
