"""Takes the sizes out of a step, so that steps which differ only in those share one kernel.

A model's layers repeat a few forms at many sizes, and most sizes only bound a loop or scale an index. A kernel is
already right for any value of a symbolic size, so each such size is replaced by a symbol:

    (n, 58, 58, 64)  ─ windows ─▶ (n, 28, 28, 3, 3, 64)  ─ reshape ─▶ (784·n, 576)
    (a, b, c, 32·d)  ─ windows ─▶ (a, e, f, g, h, 32·d)  ─ reshape ─▶ (a·e·f, 32·d·g·h)

The kernel's indices must simplify as they did before. So axes that are one and the same keep one symbol, and a
reshape's products stay products. An axis that is contiguous in memory stays a visible multiple of the kernel's
`granule`, or keeps its size if that is no such multiple.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.primitives import (
    Concat,
    Copy,
    Map,
    MatMul,
    Pad,
    Primitive,
    Reshape,
    View,
    Walk,
    WinogradInput,
    WinogradOutput,
)
from lahar.graphs.ir.size_lists import from_lists, to_lists
from lahar.graphs.ir.sizes import Size, Symbol, multiple_of, product, terms
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import KernelSpec
from lahar.shaders.codegen.places import matching_axis_groups
from lahar.shaders.kernel import Kernel
from lahar.shaders.spirv.indices import Positive

GENERALIZABLE = Map, Copy, View, Reshape, Pad, Concat, MatMul, WinogradInput, WinogradOutput
"""The primitives whose axes `_Axes` can relate. A step with any other keeps its sizes."""


class GeneralizedStep(NamedTuple):
    """A step whose sizes are symbols, and the size that each of those stands for."""

    spec: KernelSpec
    actual_sizes: Mapping[Symbol, Size]

    def specialize(self, kernel: Kernel) -> Kernel:
        """Returns the same SPIR-V, with its launch in the sizes of the original step."""
        named = {symbol.name: size for symbol, size in self.actual_sizes.items()}
        launch = kernel.groups, kernel.waves, kernel.iterations, *kernel.sizes
        groups, waves, iterations, *sizes = (from_lists(to_lists(size), named) for size in launch)
        return replace(kernel, groups=groups, waves=waves, iterations=iterations, sizes=tuple(sizes))


def generalize(spec: KernelSpec, granule: int) -> GeneralizedStep | None:
    """Returns the step with symbols for its sizes, or None if some size cannot be followed through it."""
    step = spec.step
    try:
        axes = _Axes(spec, granule)
        # Symbols are numbered in the order of memory, which other views of the same tensors do not change.
        layouts = {value: axes.layout(value, spec.layouts[value]) for value in step.tensors}
        new = {value: axes.resized(value) for value in (*step.operands, *step.members)}
        for value in step.members:
            new[value].primitive = axes.primitive(value)
            new[value].inputs = tuple(new.get(x, x) for x in value.inputs)
    except _CannotGeneralize:
        return None
    results, members, operands, path = (
        tuple(new[x] for x in values) for values in (step.results, step.members, step.operands, step.path)
    )
    step = Step(results, members, operands, None if step.core is None else new[step.core], path)
    return GeneralizedStep(
        spec._replace(step=step, layouts={new[x]: own for x, own in layouts.items()}), axes.actual_sizes
    )


class _CannotGeneralize(Exception):
    """The step has a primitive, a reshape or an offset whose sizes cannot be replaced by symbols."""


@dataclass(eq=False)
class _Axis:
    """A node of a union-find forest. What is known of axes that are the same is kept at their root."""

    size: Size
    parent: _Axis | None = None
    factors: Sequence[_Axis] = ()
    """The axes that a reshape merges into this one, slowest first."""

    @property
    def root(self) -> _Axis:
        return self.parent.root if self.parent else self

    @property
    def leaves(self) -> list[_Axis]:
        return [leaf for factor in self.root.factors for leaf in factor.leaves] or [self.root]

    def join(self, other: _Axis) -> None:
        root, other = self.root, other.root
        if root is not other and root.size == other.size:
            other.parent = root
            root.split(other.factors)

    def split(self, factors: Sequence[_Axis]) -> None:
        """Notes that this axis is the product of `factors`. Two reshapes of one axis must agree."""
        root = self.root
        if len(factors) == 1:
            root.join(factors[0])
        elif not root.factors:
            root.factors = factors
        elif factors and [x.size for x in factors] != [x.size for x in root.factors]:
            raise _CannotGeneralize
        else:
            for own, other in zip(root.factors, factors, strict=False):
                own.join(other)


class _Axes:
    """Finds which axes of a step's values are the same. Each gets its symbol when it is first asked for."""

    def __init__(self, spec: KernelSpec, granule: int) -> None:
        step, self._granule, self._target = spec.step, granule, spec.target
        self._of = {x: [_Axis(size) for size in x.shape] for value in step.members for x in (value, *value.inputs)}
        if not all(isinstance(x.primitive, GENERALIZABLE) for x in step.members) or any(0 in x.shape for x in self._of):
            raise _CannotGeneralize
        self._parallel: list[tuple[_Axis, _Axis]] = []
        """Pairs of axes, of any sizes, along which a step to the next element is the same step in memory."""
        self._fixed: set[_Axis] = set()
        for value in step.members:
            self._relate(value)
        fastest = [self._of[x][i] for x in step.tensors for i in _fastest(x, spec.layouts[x])]
        self._contiguous = self._with_parallel_axes([*fastest, *map(self._unrolled_axis, step.matmuls)])
        self._general: dict[_Axis, Size] = {}
        self.actual_sizes: dict[Symbol, Size] = {}

    def layout(self, value: Value, layout: Layout) -> Layout:
        extents = list(layout.extents)
        for axis in layout.order:
            size = self._size(self._of[value][axis])
            if extents[axis] == value.shape[axis]:
                extents[axis] = size
            elif not isinstance(extents[axis], int):
                extents[axis] = self._symbol(extents[axis], self._target.vector_width)
        return Layout(layout.order, tuple(extents))

    def resized(self, value: Value) -> Value:
        """Returns a copy of a value with symbolic sizes.

        Its order of axes is reset, since only the layouts matter here.
        """
        result = copy(value)
        result.shape, result.order = tuple(map(self._size, self._of[value])), tuple(range(value.rank))
        return result

    def primitive(self, value: Value) -> Primitive:
        """Returns a value's primitive with symbolic offsets and strides, except along a contiguous axis."""
        source = self._of[value.inputs[0]]
        match primitive := value.primitive:
            case Pad(starts):
                return replace(primitive, starts=tuple(map(self._offset, starts, source)))
            case View(starts, walks):
                steps = (x and Walk(x.axis, cast("int", self._offset(x.step, source[x.axis]))) for x in walks)
                return View(tuple(map(self._offset, starts, source)), tuple(steps))
        return primitive

    def _relate(self, value: Value) -> None:
        """Joins the axes of a value to those of its inputs."""
        own, (source, *others) = self._of[value], (self._of[x] for x in value.inputs)
        match value.primitive:
            case View(_, walks):
                for axis, walk in zip(own, walks, strict=True):
                    if walk and walk.step == 1:
                        self._match([axis], [source[walk.axis]])
            case Reshape():
                for to, start in matching_axis_groups(value.shape, value.inputs[0].shape):
                    few, many = sorted(([x for x in run if x.size != 1] for run in (own[to], source[start])), key=len)
                    if len(few) > 1 or product(x.size for x in few) != product(x.size for x in many):
                        raise _CannotGeneralize
                    for axis in few:
                        axis.split(many)
                        self._parallel.append((axis, many[-1]))
            case MatMul():
                self._match(own[:-1], source)
                self._match([*own[:-2], source[-1], own[-1]], others[0])
            case WinogradInput():
                self._match([own[1], own[-1]], [source[0], source[-1]])
            case WinogradOutput(tile=tile):
                image, filters = others
                self._match([own[0], own[0], own[-1], own[-1]], [source[1], image[0], source[-1], filters[-1]])
                self._match([image[-1]], [filters[0]])
                for pixels, tiles in zip(own[1:3], source[2:4], strict=True):
                    if tile > 2 and pixels.size == tiles.size * tile:  # That spares a large tile its many edge tests.
                        pixels.split([tiles, side := _Axis(tile)])
                        self._fixed.add(side)
            case _:
                for axes in (source, *others):
                    self._match(own, axes)

    def _match(self, axes: Iterable[_Axis], others: Iterable[_Axis]) -> None:
        for axis, other in zip(axes, others, strict=False):
            axis.join(other)
            self._parallel.append((axis, other))

    def _unrolled_axis(self, matmul: Value) -> _Axis:
        """Returns a matmul's innermost axis of K, and fixes the sizes that its tile must know.

        Those are the width of a panel, and any size that the tile cannot cut up as usual.
        """
        depth, columns = (axis.leaves for axis in self._of[matmul.inputs[1]][-2:])
        self._fixed |= self._with_parallel_axes(columns[-1:])
        if self._target.panel_width(matmul.shape[-1]) != self._target.panel_width(1 << 20):
            self._fixed.update(columns)
        if not multiple_of(depth[-1].size, self._granule):
            self._fixed.update(depth)
        return depth[-1]

    def _with_parallel_axes(self, axes: Iterable[_Axis]) -> set[_Axis]:
        """Returns the roots of these axes, and of all axes that are parallel to them."""
        found, pairs = {axis.root for axis in axes}, [{a.root, b.root} for a, b in self._parallel]
        while more := {axis for pair in pairs if pair & found for axis in pair} - found:
            found |= more
        return found

    def _size(self, axis: _Axis) -> Size:
        if (root := axis.root) not in self._general:
            granule = self._granule if root in self._contiguous else 1
            fixed = root.size == 1 or not multiple_of(root.size, granule) or any(x.root is root for x in self._fixed)
            if root.factors:
                self._general[root] = product(map(self._size, root.factors))
            else:
                kept = fixed and isinstance(root.size, int)
                self._general[root] = root.size if kept else self._symbol(root.size, granule)
        return self._general[root]

    def _offset(self, size: Size, axis: _Axis) -> Size:
        if not isinstance(size, int):
            raise _CannotGeneralize
        return size if size < 2 or axis.root in self._contiguous else self._symbol(size, 1)

    def _symbol(self, size: Size, granule: int) -> Size:
        """Returns a new symbol for a size, times the largest factor of the granule that divides the size."""
        factor = math.gcd(granule, *terms(size).values())
        kind, letter = (Positive, "p") if isinstance(size, int) else (Symbol, "s")  # A kernel's key has only names.
        self.actual_sizes[symbol := kind(f"{letter}{len(self.actual_sizes):02}")] = size // factor
        return symbol.size * factor


def _fastest(value: Value, layout: Layout) -> list[int]:
    """Returns a list of the axis along which a stored value is contiguous, which is empty for a single element."""
    return [axis for axis in layout.order if value.shape[axis] != 1][-1:]
