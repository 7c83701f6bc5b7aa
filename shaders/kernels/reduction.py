"""The kernel for a step with reductions: softmax, the norms, sums and extremes, and what is fused in.

A row is the set of elements that reduce to one value, whichever axes they lie on. A workgroup takes a few rows. The
lanes (invocations) that share a row are a row group. With `across` = 2×1 and `along` = 4×2, an element is read by
lane:

                    iteration 0       iteration 1
                 +-----------------+-----------------+
        row 0    | 0 0 1 1 2 2 3 3 | 0 0 1 1 2 2 3 3 | ...    row group 0
        row 1    | 4 4 5 5 6 6 7 7 | 4 4 5 5 6 6 7 7 | ...    row group 1
                 +-----------------+-----------------+

Each lane keeps one accumulator for each of its rows. An all-reduce then gives the whole row group the row's value.
If neighbours in memory are in neighbouring rows, as in a global pool over channels-last pixels, lanes are numbered
down the drawing instead, so that their loads still coalesce.

The kernel passes over its rows once for each reduction, and once more if the result has whole rows. So a softmax takes
three passes: the maximum, the sum of exponentials, and the output.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from lahar.graphs.ir.layout import Layout, fastest_axis
from lahar.graphs.ir.primitives import Map, Reduce
from lahar.graphs.ir.sizes import Shape, Size, ceil_div, divide, product
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute, register_type, where
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce

UNROLLED = 25
"""A row no longer than this is read by one lane, with no loop."""

ONE_LANE = Spread(1, 1)


@dataclass(frozen=True)
class Reduction(KernelConfig):
    name = "reduction"
    primitives = (Reduce,)

    across: Spread
    """How a workgroup's rows are divided among row groups."""
    along: Spread
    """How one row is divided among the lanes of a row group."""

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        core, target = problem.core, problem.target
        assert isinstance(core.primitive, Reduce)
        length = product(extents := reduced_extents(core))
        if all(isinstance(size, int) for size in extents) and 0 < length <= UNROLLED:
            options = _for_short_rows(problem, int(length))
        elif fastest_axis(core.inputs[0]) not in core.primitive.axes:
            options = _for_strided_rows(problem)
        elif target.uniform_pointers:
            options = [
                (
                    Spread(1, 2 if math.prod(problem.shape) > 2 else 1),
                    spread(target, vectors_per_iteration(length, target)),
                )
            ]
        elif target.subgroup_is_simd:
            options = [(Spread(target.subgroup, 1), Spread(1, 4))]
        else:
            options = _for_contiguous_rows(problem, math.prod(problem.sizes.shape(extents)))
        for across, along in options:
            yield cls(across, along)

    def build(self, spec: KernelSpec) -> Elements:
        step = spec.step
        assert step.core is not None
        kernel = _Emitter(spec, self.across, self.along)
        for value in step.members:
            if isinstance(value.primitive, Reduce):
                kernel.reduce(value, value.primitive)
        # The result's shape before any fused transpose or reshape tells whether it has whole rows.
        if (step.path[-1].inputs[0] if step.path else step.result).shape == step.core.shape:
            kernel.write_one_value_per_row()
        else:
            kernel.write_whole_rows()
        return kernel.elements


def vectors_per_iteration(length: Size, target: Target) -> int:
    """Returns how many vectors of a row one iteration takes: about four, and so that the last one wastes few."""
    if not isinstance(vectors := ceil_div(length, target.subgroup), int):
        return 4
    return min((4, 5, 6, 3, 2), key=lambda each: -vectors % each)


def _for_short_rows(problem: Problem, length: int) -> list[tuple[Spread, Spread]]:
    """Returns the spreads in which a lane takes whole rows, and unrolls them if that fits its registers."""
    share, unrolled = problem.spread(2), Spread(1, length)
    if problem.target.subgroup_is_simd:
        return [(share, unrolled)]
    if share.each * length <= problem.target.accumulators // 2:
        return [(share, unrolled), (share, ONE_LANE)]
    options = [(share._replace(each=min(share.each, 4)), ONE_LANE), (share._replace(each=1), unrolled)]
    return options if len(reductions(problem.step)) == 1 else options[::-1]


def _for_strided_rows(problem: Problem) -> list[tuple[Spread, Spread]]:
    """Returns the spreads for rows that are interleaved in memory. On a GPU, lanes share a row if rows are few."""
    target, whole_rows = problem.target, (problem.spread(2), ONE_LANE)
    if target.uniform_pointers and not problem.is_tiny:  # Lavapipe spills every accumulator in each iteration.
        return [(problem.spread(2), Spread(1, 4)), whole_rows]
    if target.subgroup_is_simd:
        return [whole_rows]
    options = [whole_rows, (Spread(8, target.vector_width), Spread(16, 1))]
    return options if math.prod(problem.shape) >= 2 * target.cores * 64 * target.vector_width else options[::-1]


def _for_contiguous_rows(problem: Problem, length: int) -> list[tuple[Spread, Spread]]:
    """Returns a GPU's spreads, first the smallest row group that loads a row at once.

    Many short rows get 32 lanes at most.
    """
    width = problem.target.vector_width
    most = 32 if math.prod(problem.shape) >= 8 * problem.target.cores and length <= 1024 else 128
    best = next(lanes for lanes in (8, 32, 128) if lanes == most or lanes * width >= length)
    return [(Spread(128 // lanes, 1), Spread(lanes, width)) for lanes in (best, 8, 32, 128)]


def reductions(step: Step) -> list[Value]:
    return [x for x in step.members if isinstance(x.primitive, Reduce)]


def reduced_extents(value: Value) -> Shape:
    """Returns the sizes of the axes that a reduction runs over."""
    assert isinstance(value.primitive, Reduce)
    return tuple(value.inputs[0].shape[axis] for axis in value.primitive.axes)


def accumulate(
    elements: Elements, step: Step, value: Value, total: Var, place: Place, given: Mapping[Value, Var]
) -> Var:
    """Takes one more term into a reduction. A sum of products, such as a variance, takes one multiply-add for each."""
    assert isinstance(value.primitive, Reduce)
    (term,), function = value.inputs, value.primitive.function
    if term.primitive == Map("multiply") and term in step.members and term.dtype.kind == "f" and function == "add":
        a, b = (elements.read(factor, place, given) for factor in term.inputs)
        return a.call(Glsl.Fma, b, total)
    return compute(function, [total, elements.read(term, place, given)], value.dtype)


@dataclass
class _Row:
    """One of the rows that a lane works on."""

    start: Place
    bound: tuple[Size, Size]
    """The row's number, and how many rows there are. The last workgroup may have rows that do not exist."""
    reduced: dict[Value, Var] = field(default_factory=dict)
    """The reductions finished so far, which later passes read: a softmax's maximum, or a norm's mean."""

    def place(self, offset: Place) -> Place:
        return tuple(i + j for i, j in zip(self.start, offset, strict=True))


class _Emitter:
    """The kernel under construction. Making one assigns rows to lanes, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, across: Spread, along: Spread) -> None:
        core = spec.step.core
        assert core is not None and isinstance(core.primitive, Reduce)
        source, axes = core.inputs[0], core.primitive.axes
        self._along, self._step, grid = along, spec.step, Layout(source.order, core.shape)
        self._row_layout = Layout(source.order, tuple(n if a in axes else 1 for a, n in enumerate(source.shape)))

        groups, shuffles = ceil_div(grid.count, across.width), min(along.lanes, spec.target.subgroup) > 1
        self.elements = Elements(spec, groups, across.lanes * along.lanes, subgroups=shuffles)
        self._k = k = self.elements.k

        # Neighbouring lanes read neighbouring memory, so a row group is adjacent only if a row's elements are.
        self._lane_stride = stride = 1 if fastest_axis(source) in axes else across.lanes
        row_group, lane_in_row = divide(k.lane, along.lanes) if stride == 1 else divide(k.lane, stride)[::-1]
        self._lane_in_row = lane_in_row if along.lanes > 1 else 0
        numbers = across.indices(k.group, row_group if across.lanes > 1 else 0)
        self._rows = [_Row(unravel(number, grid), (number, grid.count)) for number in numbers]

    def reduce(self, value: Value, primitive: Reduce) -> None:
        """Emits one pass: each lane accumulates its share of every row, and then each row group combines them."""

        def combine(a: Var, b: Var) -> Var:
            return compute(primitive.function, [a, b], value.dtype)

        k = self._k
        identity = k.constant(primitive.identity(value.dtype), register_type(value.dtype))
        accumulators = [k.cell(identity) for _ in self._rows]
        with self._loop_along_rows() as offsets:
            for row, accumulator in zip(self._rows, accumulators, strict=True):
                total = accumulator.get()
                for index, offset in offsets:
                    more = accumulate(self.elements, self._step, value, total, row.place(offset), row.reduced)
                    total = where(k.inside((index, self._row_layout.count)), more, total)
                accumulator.set(total)
        totals = all_reduce(combine, [each.get() for each in accumulators], self._along.lanes, self._lane_stride)
        for row, total in zip(self._rows, totals, strict=True):
            row.reduced[value] = total

    def write_one_value_per_row(self) -> None:
        """Emits the epilogue of a plain reduction. The whole row group has the value, and one lane writes."""
        is_first_lane = (self._lane_in_row, 1)
        self.elements.write([(row.start, row.reduced, self._k.inside(row.bound, is_first_lane)) for row in self._rows])

    def write_whole_rows(self) -> None:
        """Emits the last pass of a softmax or a norm, which reads each element again and writes its result."""
        with self._loop_along_rows() as offsets:
            self.elements.write(
                [
                    (row.place(offset), row.reduced, self._k.inside(row.bound, (index, self._row_layout.count)))
                    for index, offset in offsets
                    for row in self._rows
                ]
            )

    @contextmanager
    def _loop_along_rows(self) -> Iterator[list[tuple[Size, Place]]]:
        """Gives this lane's elements in one iteration: the index of each in a row, and its offset from the start."""
        with self._k.loop(ceil_div(self._row_layout.count, self._along.width)) as iteration:
            yield [(i, unravel(i, self._row_layout)) for i in self._along.indices(iteration, self._lane_in_row)]
