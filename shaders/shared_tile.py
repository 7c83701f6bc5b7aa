"""Matrix products and convolutions for real GPUs: slabs in shared memory, and a block of sums in each lane's registers.

A convolution's left side is a view of its padded input's windows, so they are gathered as they are staged.
"""

from lahar.graphs.sizes import ceil_div
from lahar.shaders.elements import Elements, Job
from lahar.shaders.products import start_tile
from lahar.shaders.sharing import barrier
from lahar.shaders.slabs import Slabs, fetch


def shared_tile(job: Job, height: int, width: int, depth: int, lanes: int, across: int) -> Elements:
    core = job.step.core
    assert core
    (a, b), (rows, columns) = core.inputs, core.shape[-2:]
    elements, batch, tile_row, tile_column = start_tile(job, height, width, lanes)
    k, top, left = elements.k, tile_row * height, tile_column * width
    slabs, turns = Slabs(k, height, width, depth, across), ceil_div(a.shape[-1], depth)
    cells = slabs.zeros()

    # Each slab is on its way from memory while the one before it is multiplied.
    with k.loop(turns + 1) as turn:
        start = k.clamp(turn, turns) * depth
        lefts = fetch(elements, a, (*batch, top, start), -1, (height, depth))
        rights = fetch(elements, b, (*batch, start, left), -2, (depth, width))
        with k.when(k.index(turn) > 0):
            slabs.multiply(cells)
        barrier(k)
        lefts.put(slabs.lefts, depth // 4)
        rights.put(slabs.rights, width // 4)
        barrier(k)

    elements.write(
        [
            ((*batch, top + i, left + j), {core: cell.get()}, k.inside((top + i, rows), (left + j, columns)))
            for i, row in zip(slabs.rows, cells, strict=True)
            for j, cell in zip(slabs.columns, row, strict=True)
        ]
    )
    return elements
