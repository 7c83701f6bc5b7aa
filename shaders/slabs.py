"""Staging for real GPUs: a workgroup fetches a slab of each side of a product once, and all its lanes multiply them.

Every access to shared memory is 16 bytes wide. Eight neighbouring lanes either read one vector or eight in a row, so
they never collide on a bank, and the slabs need no padding.
"""

from collections.abc import Callable
from typing import NamedTuple

from lahar.graphs.layout import Layout, fastest_axis
from lahar.graphs.passes.products import unpacks
from lahar.graphs.sizes import Size, divide
from lahar.graphs.values import Value
from lahar.shaders.elements import Elements, Place, unravel
from lahar.shaders.language import Builder, Cell, Var
from lahar.shaders.sharing import Shared
from lahar.shaders.spirv import F32, Glsl


def is_transposed(matrix: Value) -> bool:
    """Whether its neighbours in memory lie down a column."""
    return fastest_axis(matrix) == matrix.rank - 2


def reader(elements: Elements, matrix: Value, batch: Place, summed: int) -> Callable[[Size, Size], Var]:
    """Reads by row and column. Past the end of the `summed` axis lie zeros, and past the other's end, anything."""

    def read(row: Size, column: Size) -> Var:
        place = (*batch, row, column)
        element, inside = elements.read(matrix, place, {}), elements.k.inside((place[summed], matrix.shape[summed]))
        return inside.select(element, 0) if inside else element

    return read


class Fetched(NamedTuple):
    """A lane's share of a slab, as runs along rows, each with its row and its first column."""

    runs: list[tuple[Size, Size, list[Var]]]
    wanted: Var | None
    """False in a lane that only repeats another's share."""

    def put(self, shared: Shared, pitch: int, pack: Callable[[list[Var]], list[Var]] = list) -> None:
        """`pitch` is in vectors."""
        with self.runs[0][2][0].k.when(self.wanted):
            for row, column, values in self.runs:
                shared[row * pitch + column // len(values)] = pack(values)


def fetch(
    elements: Elements, matrix: Value, corner: Place, summed: int, size: tuple[int, int], run: int = 4
) -> Fetched:
    """Neighbouring lanes load neighbouring bytes. A transposed matrix comes in blocks, which turn in registers."""
    k, (*batch, top, left) = elements.k, corner
    read, load = reader(elements, matrix, tuple(batch), summed), 8 if unpacks(matrix) else k.target.quantum
    height, width = (load, run) if is_transposed(matrix) else (1, max(load, run))
    grid = Layout((1, 0) if is_transposed(matrix) else (0, 1), (size[0] // height, size[1] // width))
    runs = []
    for start in range(0, int(grid.count), k.lanes):
        down, across = unravel((start + k.lane) % grid.count, grid)
        for row in (down * height + i for i in range(height)):
            for column in (across * width + j for j in range(0, width, run)):
                runs.append((row, column, [read(top + row, left + column + j) for j in range(run)]))
    return Fetched(runs, k.inside((k.lane, grid.count)))


class Slabs:
    """A tile of `height` by `width`, of which each lane sums some rows and some runs of four columns."""

    def __init__(self, k: Builder, height: int, width: int, depth: int, across: int) -> None:
        self._k, self._width, self._depth = k, width, depth
        self.lefts, self.rights = Shared(k, F32, height * depth // 4, 4), Shared(k, F32, depth * width // 4, 4)
        row, column = divide(k.lane, across)
        self.rows = [start + row for start in range(0, height, k.lanes // across)]
        self.columns = [start + 4 * column + j for start in range(0, width, 4 * across) for j in range(4)]

    def zeros(self) -> list[list[Cell]]:
        return [[self._k.cell(self._k.constant(0, F32)) for _ in self.columns] for _ in self.rows]

    def multiply(self, cells: list[list[Cell]]) -> None:
        """Adds the product of what is staged."""
        with self._k.loop(self._depth // 4) as turn:
            sums = [[cell.get() for cell in row] for row in cells]
            lefts = [self.lefts[row * self._depth // 4 + turn] for row in self.rows]
            for step in range(4):
                first = (4 * turn + step) * self._width
                rights = [y for column in self.columns[::4] for y in self.rights[(first + column) // 4]]
                sums = [
                    [xs[step].call(Glsl.Fma, y, total) for y, total in zip(rights, totals, strict=True)]
                    for xs, totals in zip(lefts, sums, strict=True)
                ]
            for row, totals in zip(cells, sums, strict=True):
                for cell, total in zip(row, totals, strict=True):
                    cell.set(total)
