"""Proves that the rows of a batch do not affect one another. A name on an axis proves nothing."""

from dataclasses import dataclass

from lahar.graphs.primitives import (
    Concat,
    Convolution,
    Gather,
    Iota,
    MatMul,
    Pad,
    Reduce,
    Reshape,
    SizeData,
    Softmax,
    View,
)
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Expression, Size, product, symbols
from lahar.graphs.trace import Trace
from lahar.graphs.values import Value, ancestry


@dataclass(frozen=True)
class BatchAxes:
    """Where the rows lie. An input that is not listed must be the same for all of them."""

    inputs: dict[str, int]
    outputs: dict[str, int]


class _Dependent(Exception):
    pass


def batch_axes(trace: Trace) -> BatchAxes | str:
    """The batch is the first free axis of the first input. Gives the axes that carry it, or the reason for refusing."""
    if trace.cut:
        return "it runs in stages"
    if trace.random:
        return "it draws random numbers"
    first = next(iter(trace.inputs.values()), None)
    batch = next((size for size in first.shape if isinstance(size, Expression)), None) if first else None
    if batch is None:
        return "its first input has no free axis"
    axes: dict[Value, int | None] = {}
    results = [*trace.inputs.values(), *trace.outputs.values()]
    for value in ancestry(results, lambda value: value.folded):
        try:
            axes[value] = None if value.folded else _follow(value, batch, [axes[x] for x in value.inputs])
        except _Dependent as reason:
            return f"layer {value.layer!r} {reason}"
    for name, value in trace.outputs.items():
        if (axis := axes[value]) is None or value.shape[axis] != batch:
            return f"output {name!r} has no axis with one entry for each row"
    return BatchAxes(
        *({n: a for n, x in ends.items() if (a := axes[x]) is not None} for ends in (trace.inputs, trace.outputs))
    )


def _follow(value: Value, batch: Expression, sources: list[int | None]) -> int | None:
    """The axis that falls into equal parts, one for each row, such that no part depends on another row."""

    def depends(size: Size) -> bool:
        return batch.symbol in symbols(size)

    found = [axis for axis, size in enumerate(value.shape) if depends(size)]
    if len(found) > 1:
        raise _Dependent("has two axes that grow with the batch")
    axis, source = found[0] if found else None, sources[0] if sources else None
    if axis is not None and depends(value.shape[axis] // batch):
        raise _Dependent("has an axis that is no multiple of the batch")

    match value.primitive:
        case SizeData(elements) if any(map(depends, elements)):
            raise _Dependent("uses the size of the batch as data")
        case Iota() if axis is not None:
            raise _Dependent("counts along the batch")
        case Reduce(_, reduced) | Softmax(reduced) if source in reduced:
            raise _Dependent("reduces over the batch")
        case MatMul() if source == value.rank - 1:
            raise _Dependent("sums over the batch")
        case Convolution() if source not in (None, 0) or sources[1] is not None:
            raise _Dependent("slides along the batch")
        case Recurrence() if axis not in (None, 2) or sources[0] is not None:
            raise _Dependent("recurs along the batch")
        case Concat(along) if along == axis:
            raise _Dependent("concatenates along the batch")
        case Gather(along) if along == source:
            raise _Dependent("indexes along the batch")
        case Pad(starts) if any(map(depends, starts)) or (axis is not None and not _same_size(value, axis, source)):
            raise _Dependent("pads along the batch")
        case Reshape() if source is not None:
            if axis is None or product(value.shape[:axis]) != product(value.inputs[0].shape[:source]):
                raise _Dependent("reshapes rows into one another")
        case View(starts, walks):
            walkers = [place for place, walk in enumerate(walks) if walk and walk.axis == source]
            if source is None:
                whole = axis is None or walks[axis] is None
            else:
                whole = walkers == [axis] and walks[walkers[0]] == (source, 1) and _same_size(value, walkers[0], source)
            if not whole or any(map(depends, starts)):
                raise _Dependent("slices or slides along the batch")
    return axis


def _same_size(value: Value, axis: int, source: int | None) -> bool:
    return source is not None and value.shape[axis] == value.inputs[0].shape[source]
