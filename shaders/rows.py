"""The kernel for a step with reductions: pooling, softmax, the norms and whatever is fused with them.

A row is the set of elements that reduce to one. The kernel passes over each row once for each reduction, and once more
if the result has whole rows. Neighbours in memory are either in one row ("along") or in neighbouring rows ("across").
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lahar.graphs.layout import Layout, fastest_axis
from lahar.graphs.primitives import DType, Reduce
from lahar.graphs.sizes import Size, ceil_div, divide
from lahar.graphs.values import Value
from lahar.shaders.elements import Elements, Job, Place, unravel
from lahar.shaders.functions import compute, register_type
from lahar.shaders.language import Var
from lahar.shaders.sharing import fold_lanes
from lahar.shaders.spread import Spread


def rows(job: Job, across: Spread, along: Spread, windows: int) -> Elements:
    """`across` spreads rows over lanes, and `along` the elements of one row.

    A lane also takes its rows at `windows` neighbouring places on the next slower axis.
    """
    step, target = job.step, job.target
    assert step.core and isinstance(step.core.primitive, Reduce)
    source, axes, shape = step.core.inputs[0], step.core.primitive.axes, step.core.shape
    inner = Layout(source.order, tuple(n if a in axes else 1 for a, n in enumerate(source.shape)))
    slower = [axis for axis in source.order if shape[axis] != 1][-2:][:1]
    scale = [windows if axis in slower else 1 for axis in range(source.rank)]
    outer = Layout(source.order, tuple(map(ceil_div, shape, scale)))

    lanes = across.lanes * along.lanes
    elements = Elements(
        job, ceil_div(outer.count, across.width), lanes, subgroups=min(along.lanes, target.subgroup) > 1
    )
    k, stride = elements.k, 1 if fastest_axis(source) in axes else across.lanes
    team, member = divide(k.lane, along.lanes) if stride == 1 else divide(k.lane, stride)[::-1]
    starts, rows_inside = [], []
    for window in range(windows if slower else 1):
        for number in across.indices(k.group, team if across.lanes > 1 else 0):
            starts.append(tuple(i * n + window % n for i, n in zip(unravel(number, outer), scale, strict=True)))
            rows_inside.append([(number, outer.count), *((starts[-1][a], shape[a]) for a in slower if windows > 1)])
    given: list[dict[Value, Var]] = [{} for _ in starts]

    @contextmanager
    def each_element() -> Iterator[list[tuple[Size, list[Place]]]]:
        """Loops along the rows. Gives some indices along them and, for each, its place in every row."""
        with k.loop(ceil_div(inner.count, along.width)) as turn:
            indices = along.indices(turn, member if along.lanes > 1 else 0)
            yield [(i, [_add(start, unravel(i, inner)) for start in starts]) for i in indices]

    for value in step.members:
        if isinstance(fold := value.primitive, Reduce):
            identity = k.constant(fold.identity(value.dtype), register_type(value.dtype))
            cells = [k.cell(identity) for _ in starts]
            with each_element() as batch:
                for row, cell in enumerate(cells):
                    total = cell.get()
                    for index, places in batch:
                        element = elements.read(value.inputs[0], places[row], given[row])
                        inside = k.inside((index, inner.count))
                        element = inside.select(element, identity) if inside else element
                        total = compute(fold.function, [total, element], value.dtype)
                    cell.set(total)
            combine = partial(_combine, fold.function, value.dtype)
            for row, total in enumerate(fold_lanes(combine, [cell.get() for cell in cells], along.lanes, stride)):
                given[row][value] = total

    if (step.path[-1].inputs[0] if step.path else step.result).shape == shape:
        leader = [(member, 1)] if along.lanes > 1 else []
        elements.write([(starts[row], given[row], k.inside(*rows_inside[row], *leader)) for row in range(len(starts))])
    else:
        with each_element() as batch:
            elements.write(
                [
                    (place, given[row], k.inside(*rows_inside[row], (index, inner.count)))
                    for index, places in batch
                    for row, place in enumerate(places)
                ]
            )
    return elements


def _add(a: Place, b: Place) -> Place:
    return tuple(i + j for i, j in zip(a, b, strict=True))


def _combine(function: str, dtype: DType, a: Var, b: Var) -> Var:
    return compute(function, [a, b], dtype)
