"""Matrix products for real GPUs: a workgroup stages slabs of both sides in shared memory.

It keeps within what every Vulkan device has: 128 invocations, 7 KiB of shared memory and no subgroup operations.
"""

from lahar.graphs.sizes import Size, ceil_div, divide
from lahar.graphs.values import Value
from lahar.shaders.elements import Elements, Job
from lahar.shaders.language import F32, Cells, Var
from lahar.shaders.products import start_tile
from lahar.shaders.spirv import Glsl

HEIGHT, WIDTH, SLAB, LANES = 32, 64, 16, 128
"""Each lane computes 4×4 of the tile."""

_PITCH = SLAB + 1  # An odd pitch puts the rows that lanes read together on different banks.


def shared_tile(job: Job) -> Elements:
    core = job.step.core
    assert core
    (a, b), (rows, columns) = core.inputs, core.shape[-2:]
    depth = a.shape[-1]
    elements, batch, tile_row, tile_column = start_tile(job, HEIGHT, WIDTH, LANES)
    k, top, left = elements.k, tile_row * HEIGHT, tile_column * WIDTH
    lefts, rights = Cells(k, F32, shared=HEIGHT * _PITCH), Cells(k, F32, shared=SLAB * WIDTH)
    down, across = (4 * i for i in divide(k.lane, WIDTH // 4))
    cells = {(i, j): k.cell(k.constant(0, F32)) for i in range(4) for j in range(4)}

    def fetch(value: Value, row: Size, column: Size, step: Size) -> Var:
        element, inside = elements.read(value, (*batch, row, column), {}), k.inside((step, depth))
        return inside.select(element, 0) if inside else element

    with k.loop(ceil_div(depth, SLAB)) as turn:
        start = turn * SLAB
        for i in range(4):
            row, step = divide(4 * k.lane + i, SLAB)
            lefts[row * _PITCH + step] = fetch(a, top + row, start + step, start + step)
            for half in range(0, SLAB * WIDTH, 4 * LANES):
                step, column = divide(half + 4 * k.lane + i, WIDTH)
                rights[step * WIDTH + column] = fetch(b, start + step, left + column, start + step)
        k.barrier()
        sums = {place: cell[()] for place, cell in cells.items()}
        for step in range(SLAB):
            xs = [lefts[(down + i) * _PITCH + step] for i in range(4)]
            ys = [rights[step * WIDTH + across + j] for j in range(4)]
            sums = {(i, j): xs[i].call(Glsl.Fma, ys[j], total) for (i, j), total in sums.items()}
        for place, total in sums.items():
            cells[place][()] = total
        k.barrier()

    places = {(i, j): (top + down + i, left + across + j) for i, j in cells}
    elements.write(
        [
            ((*batch, row, column), {core: cells[place][()]}, k.inside((row, rows), (column, columns)))
            for place, (row, column) in places.items()
        ]
    )
    return elements
