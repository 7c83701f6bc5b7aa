"""The arithmetic on an element's coordinates: through views and reshapes, and to its position in memory.

An unrolled tile reads hundreds of elements, but each of their coordinates takes only a few values. So the axes are
worked on apart, and each result is remembered.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise
from operator import mul
from typing import TypeAlias

from lahar.graphs.ir.layout import Layout, dense
from lahar.graphs.ir.primitives import View
from lahar.graphs.ir.sizes import (
    CACHED_RESULTS,
    Atom,
    Division,
    Shape,
    Size,
    Terms,
    divide,
    polynomial,
    product,
    terms,
)

Place: TypeAlias = tuple[Size, ...]
"""The coordinates of an element."""

Move: TypeAlias = Callable[[Place], Place]


def unravel(position: Size, layout: Layout) -> Place:
    """Returns the place at a position, which inverts `layout.position`. Past the end, the slowest axis overruns."""
    place: list[Size] = [0] * len(layout.order)
    axes = [axis for axis in layout.order if layout.extents[axis] != 1]
    for axis in reversed(axes[1:]):
        position, place[axis] = divide(position, layout.extents[axis])
    if axes:
        place[axes[0]] = position
    return tuple(place)


def viewing(view: View) -> Move:
    """Returns the function from a place in a view to the place in its input."""
    walks = [(axis, *walk) for axis, walk in enumerate(view.walks) if walk]
    advance = cache(lambda start, coordinate, step: start + coordinate * step)

    def move(place: Place) -> Place:
        source = list(view.starts)
        for axis, to, step in walks:
            start = source[to]
            source[to] = place[axis] if step == 1 and start == 0 else advance(start, place[axis], step)
        return tuple(source)

    return move


def reshaping(shape: Shape, other: Shape) -> Move:
    """Returns the function from a place in one shape to the same element's place in another."""
    parts = [(own, cache(partial(_moved, shape[own], other[to]))) for own, to in matching_axis_groups(shape, other)]

    def move(place: Place) -> Place:
        result: Place = ()
        for axes, reshape in parts:
            result += reshape(place[axes])
        return result

    return move


def _moved(shape: Shape, other: Shape, place: Place) -> Place:
    return place if shape == other else unravel(dense(shape).position(place), dense(other))


def matching_axis_groups(shape: Shape, other: Shape) -> list[tuple[slice, slice]]:
    """Cuts the axes of a reshape's two shapes into the shortest groups that have as many elements on both sides."""
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise(_cuts(shape, other))]


def _cuts(shape: Shape, other: Shape) -> list[tuple[int, int]]:
    """Returns the pairs of axes that have as many elements before them in one shape as in the other, in order."""
    if shape and other and shape[-1] == other[-1]:
        return [*_cuts(shape[:-1], other[:-1]), (len(shape), len(other))]
    if shape and other and shape[0] == other[0]:
        return [(0, 0), *((a + 1, b + 1) for a, b in _cuts(shape[1:], other[1:]))]
    ends = [{count: axis for axis, count in enumerate(accumulate(x[:-1], mul), 1)} for x in (shape, other)]
    inner = [(axis, ends[1][count]) for count, axis in ends[0].items() if count in ends[1] and count not in (0, 1)]
    return [(0, 0), *inner, (len(shape), len(other))]


def positioning(layout: Layout) -> Callable[[Place], Size]:
    """Returns a function like `layout.position`, whose results have been through `without_remainders`."""

    def offset(stride: Size, coordinate: Size) -> Terms:
        return terms(without_remainders(coordinate * stride))

    strides = accumulate((layout.extents[axis] for axis in reversed(layout.order)), mul, initial=1)
    offsets = [(axis, cache(partial(offset, x))) for axis, x in zip(reversed(layout.order), strides, strict=False)]

    def position(place: Place) -> Size:
        total: dict[tuple[Atom, ...], int] = {}
        for axis, offset in offsets:
            for atoms, coefficient in offset(place[axis]).items():
                total[atoms] = total.get(atoms, 0) + coefficient
        return polynomial(total)

    return position


def without_remainders(index: Size) -> Size:
    """Rewrites each x % n as x - n * (x // n), so that splitting an index and joining it again cancels."""
    if all(map(_lacks_remainders, terms(index))):
        return index
    parts: dict[tuple[Atom, ...], int] = defaultdict(int)
    for atoms, coefficient in terms(index).items():
        for expanded, factor in terms(_expanded(atoms)).items():
            parts[expanded] += coefficient * factor
    return polynomial(parts)


@lru_cache(maxsize=CACHED_RESULTS)
def _lacks_remainders(atoms: tuple[Atom, ...]) -> bool:
    return not any(isinstance(atom, Division) and atom.remainder for atom in atoms)


@lru_cache(maxsize=CACHED_RESULTS)
def _expanded(atoms: tuple[Atom, ...]) -> Size:
    return product(
        without_remainders(atom.numerator - atom.numerator // atom.divisor * atom.divisor)
        if isinstance(atom, Division) and atom.remainder
        else atom.size
        for atom in atoms
    )
