"""Assigns an output tile to each workgroup, for the matmul (GEMM and GEMV) and attention kernels.

Workgroups are numbered down a band of tile rows and then to the right, which is known as grouped ordering or tile
swizzling. Those that run at the same time then read the same parts of both operands, and find them in cache. With
bands of 3 tile rows, each tile of the output goes to workgroup:

              +----+----+----+----+
              |  0 |  3 |  6 |  9 |
    band 0    |  1 |  4 |  7 | 10 |
              |  2 |  5 |  8 | 11 |
              +----+----+----+----+
    band 1    | 12 | 15 | 18 | 21 |
              |    ...            |
"""

from typing import NamedTuple

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.sizes import Size, ceil_div, product
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import Place, unravel

MAX_BAND_ROWS = 32
"""The most tile rows in a band. The bands of one matmul are all of the same height."""


class OutputTile(NamedTuple):
    """A new kernel, and the position of the tile that its workgroup computes."""

    elements: Elements
    batch: Place
    row: Size
    """The tile's row, counted in tiles.

    It may lie past the output's end, since the last band is as tall as the others.
    """
    column: Size
    """The tile's column, counted in tiles."""


def start_tile(spec: KernelSpec, height: int, width: int, lanes: int, *, subgroups: bool = False) -> OutputTile:
    """Starts a kernel with one workgroup of `lanes` invocations for each `height` × `width` tile of the output."""
    assert spec.step.core is not None
    *batch, rows, columns = spec.step.core.shape
    bands = ceil_div(ceil_div(rows, height), MAX_BAND_ROWS)
    band_rows = ceil_div(ceil_div(rows, height), bands)
    grid = (*batch, bands, ceil_div(columns, width), band_rows)
    elements = Elements(spec, product(grid), lanes, subgroups=subgroups)
    k = elements.k
    *place, band, column, row = (k.assume_below(i, n) for i, n in zip(unravel(k.group, dense(grid)), grid, strict=True))
    return OutputTile(elements, tuple(place), band * band_rows + row, column)
