"""The kernel for a step with reductions: pooling, softmax, the norms and whatever is fused with them.

A row is the set of elements that reduce to one. The kernel passes over each row once for each reduction, and once more
if the result has whole rows. Neighbours in memory are either in one row ("along") or in neighbouring rows ("across").
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lahar.graphs.layout import Layout, fastest_axis
from lahar.graphs.primitives import Reduce
from lahar.graphs.sizes import Size, ceil_div
from lahar.graphs.values import Value
from lahar.shaders.elements import Elements, Job, Place, unravel
from lahar.shaders.functions import compute, register_type
from lahar.shaders.language import Builder, Var
from lahar.shaders.spread import Spread, spread

UNROLLED = 25
"""A row no longer than this is always read across, with no loop."""


def rows(job: Job) -> Elements:
    step, target = job.step, job.target
    assert step.core and isinstance(step.core.primitive, Reduce)
    source = step.core.inputs[0]
    outer = Layout(source.order, step.core.shape)
    inner = Layout(source.order, tuple(n if a in step.core.primitive.axes else 1 for a, n in enumerate(source.shape)))

    if isinstance(inner.count, int) and 0 < inner.count <= UNROLLED:
        across, along = spread(target, 2), Spread(1, inner.count, False)
    elif fastest_axis(source) not in step.core.primitive.axes:
        across, along = spread(target, 2), Spread(1, 1, False)
    elif target.uniform_pointers:
        across, along = Spread(1, 1, False), spread(target, 4)
    else:
        across, along = Spread(target.subgroup if target.family == "software" else 64, 1, False), Spread(1, 4, False)

    elements = Elements(job, ceil_div(outer.count, across.width), across.lanes * along.lanes)
    k = elements.k
    numbers = across.indices(k.group, k.lane if across.lanes > 1 else 0)
    starts = [unravel(number, outer) for number in numbers]
    given: list[dict[Value, Var]] = [{} for _ in starts]

    @contextmanager
    def each_element() -> Iterator[list[tuple[Size, list[Place]]]]:
        """Loops along the rows. Gives some indices along them and, for each, its place in every row."""
        with k.loop(ceil_div(inner.count, along.width)) as turn:
            indices = along.indices(turn, k.lane if along.lanes > 1 else 0)
            yield [(i, [_add(start, unravel(i, inner)) for start in starts]) for i in indices]

    for value in step.members:
        if isinstance(fold := value.primitive, Reduce):
            identity = k.constant(fold.identity(value.dtype), register_type(value.dtype))
            cells = [k.cell(identity) for _ in starts]
            with each_element() as batch:
                for row, cell in enumerate(cells):
                    total = cell[()]
                    for index, places in batch:
                        element = elements.read(value.inputs[0], places[row], given[row])
                        inside = k.inside((index, inner.count))
                        element = inside.select(element, identity) if inside else element
                        total = compute(fold.function, [total, element], value.dtype)
                    cell[()] = total
            for row, cell in enumerate(cells):
                given[row][value] = _across_lanes(k, value, cell[()], along.lanes)

    rows_inside = [(number, outer.count) for number in numbers]
    if (step.path[-1].inputs[0] if step.path else step.result).shape == step.core.shape:
        leader = [(k.lane, 1)] if along.lanes > 1 else []
        elements.write([(starts[row], given[row], k.inside(rows_inside[row], *leader)) for row in range(len(starts))])
    else:
        with each_element() as batch:
            elements.write(
                [
                    (place, given[row], k.inside(rows_inside[row], (index, inner.count)))
                    for index, places in batch
                    for row, place in enumerate(places)
                ]
            )
    return elements


def _add(a: Place, b: Place) -> Place:
    return tuple(i + j for i, j in zip(a, b, strict=True))


def _across_lanes(k: Builder, reduction: Value, partial: Var, lanes: int) -> Var:
    assert isinstance(reduction.primitive, Reduce)
    parts = [k.shuffle(partial, lane) for lane in range(lanes)] if lanes > 1 else [partial]
    while len(parts) > 1:
        parts = [*parts[2:], compute(reduction.primitive.function, parts[:2], reduction.dtype)]
    return parts[0]
