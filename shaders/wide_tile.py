"""Matrix products for software drivers, where a subgroup is one CPU vector and barriers are ruinous.

One subgroup computes a tile in registers. Lanes are columns, so the right side arrives as vectors, and each element of
the left side is the same for all lanes. The left side may therefore be any view, such as a convolution's windows, and
any number of rows wastes little. The loop's body is unrolled because lavapipe spills every sum on each turn.
"""

from lahar.graphs.passes.products import panel_width
from lahar.graphs.primitives import Reshape
from lahar.graphs.sizes import Size, ceil_div, product
from lahar.graphs.values import Value
from lahar.shaders.elements import Elements, Job
from lahar.shaders.language import Var
from lahar.shaders.products import start_tile
from lahar.shaders.sharing import shuffle
from lahar.shaders.spirv import F32, Glsl


def wide_tile(job: Job, height: int) -> Elements:
    target, core = job.target, job.step.core
    assert core
    (a, b), (rows, columns) = core.inputs, core.shape[-2:]
    lanes, depth, by_address = target.subgroup, a.shape[-1], target.uniform_pointers
    elements, batch, tile_row, tile_column = start_tile(job, height, panel_width(target), lanes)
    k = elements.k

    # A tile that hangs over an edge computes the last row or vector again, which is cheaper than testing.
    my_rows = [k.clamp(tile_row * height + i, rows) for i in range(height)]
    if by_address:
        vectors = range(1 if isinstance(columns, int) and columns <= lanes else 2)
        my_columns = [k.clamp(tile_column * 2 + i, ceil_div(columns, lanes)) * lanes + k.lane for i in vectors]
    else:
        my_columns = [(tile_column * lanes + k.lane) * 4 + i for i in range(4)]
    # Without cheap uniform loads, each lane fetches one row's elements and passes them round.
    shared = not by_address and height % lanes == 0
    fetched = [k.clamp(tile_row * height + i + k.lane, rows) for i in range(0, height, lanes)] if shared else []

    def left(row: int, step: Size) -> Var:
        if shared:
            return shuffle(elements.read(a, (*batch, fetched[row // lanes], step), {}), row % lanes)
        return elements.read(a, (*batch, my_rows[row], step), {}, exists=True)

    cells = [[k.cell(k.constant(0, F32)) for _ in my_columns] for _ in my_rows]

    def accumulate(steps: list[Size]) -> None:
        def right(step: Size) -> list[Var]:
            return k.once(
                ("right", step),
                lambda: [elements.read(b, (*batch, step, column), {}, exists=True) for column in my_columns],
            )

        # A texel fetch is a call that spills every register, so those all come first, and then two rows at a time.
        for step in [] if by_address else steps:
            right(step)
        together = height if by_address else 2
        for first in range(0, height, together):
            sums = {row: [cell.get() for cell in cells[row]] for row in range(height)[first : first + together]}
            for step in steps:
                weights = right(step)
                for row, totals in sums.items():
                    x = left(row, step)
                    sums[row] = [x.call(Glsl.Fma, w, total) for w, total in zip(weights, totals, strict=True)]
            for row, totals in sums.items():
                for cell, total in zip(cells[row], totals, strict=True):
                    cell.set(total)

    unroll = _unroll(a, 32 if by_address else 8)
    turns, rest = depth // unroll, depth % unroll
    if turns != 0:
        with k.loop(turns) as turn:
            accumulate([turn * unroll + i for i in range(unroll)])
    if isinstance(rest, int):
        accumulate([turns * unroll + i for i in range(rest)])
    else:
        with k.loop(rest) as turn:
            accumulate([turns * unroll + turn])

    elements.write(
        [
            ((*batch, row, column), {core: cell.get()}, k.inside((column, columns)))
            for row, row_cells in zip(my_rows, cells, strict=True)
            for column, cell in zip(my_columns, row_cells, strict=True)
        ]
    )
    return elements


def _unroll(a: Value, most: int) -> int:
    """How many steps one turn takes. Within a straight run of the left side they differ only by constant offsets."""
    axes = a.inputs[0].shape if isinstance(a.primitive, Reshape) else a.shape
    runs = [product(axes[-count:]) for count in (1, 2)]
    for run in runs:
        if isinstance(run, int) and isinstance(a.shape[-1], int) and 0 < run <= a.shape[-1]:
            best = max(n for n in range(1, most + 1) if run % n == 0)
            if best > most // 3:
                return best
    return most // 2
