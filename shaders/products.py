"""What the kernels for matrix products share: which tile a workgroup computes."""

from typing import NamedTuple

from lahar.graphs.layout import dense
from lahar.graphs.sizes import Size, ceil_div, product
from lahar.shaders.elements import Elements, Job, Place, unravel

BAND = 32
"""Workgroups go down this many tiles before they move right, so that both operands stay in cache."""


class Tile(NamedTuple):
    elements: Elements
    batch: Place
    row: Size
    column: Size
    """Counted in tiles. The last band may reach past the last row."""


def start_tile(job: Job, height: int, width: int, lanes: int, *, subgroups: bool = False) -> Tile:
    assert job.step.core
    *batch, rows, columns = job.step.core.shape
    bands = ceil_div(ceil_div(rows, height), BAND)
    band = ceil_div(ceil_div(rows, height), bands)
    grid = (*batch, bands, ceil_div(columns, width), band)
    elements = Elements(job, product(grid), lanes, subgroups=subgroups)
    k = elements.k
    *place, which, column, within = (k.bounded(i, n) for i, n in zip(unravel(k.group, dense(grid)), grid, strict=True))
    return Tile(elements, tuple(place), which * band + within, column)
