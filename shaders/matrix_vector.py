"""Products with a few rows, for real GPUs. The right side is read once, so nothing is staged.

A team of lanes shares the sums of some columns, and adds up at the end. Packed weights are unpacked in registers.
"""

from lahar.graphs.passes.products import unpacks
from lahar.graphs.sizes import ceil_div, divide
from lahar.shaders.elements import Elements, Job
from lahar.shaders.language import Var
from lahar.shaders.products import start_tile
from lahar.shaders.sharing import fold_lanes
from lahar.shaders.slabs import is_transposed, reader
from lahar.shaders.spirv import F32, Glsl

LANES = 128


def matrix_vector(job: Job, height: int, team: int) -> Elements:
    core, quantum = job.step.core, job.target.quantum
    assert core
    (a, b), (rows, columns), teams = core.inputs, core.shape[-2:], LANES // team
    # Whichever way the right side lies, a lane loads 16 bytes of it and the next lane the next 16.
    steps, each = (32 if unpacks(b) else quantum, 2) if is_transposed(b) else (4, quantum)
    start = start_tile(job, height, teams * each, LANES, subgroups=job.target.subgroup > 1)
    elements, batch, k = start.elements, start.batch, start.elements.k
    which, member = divide(k.lane, team) if is_transposed(b) else divide(k.lane, teams)[::-1]
    left, right = reader(elements, a, batch, -1), reader(elements, b, batch, -2)
    places = [
        (start.row * height + i, (start.column * teams + which) * each + j) for i in range(height) for j in range(each)
    ]

    cells = [k.cell(k.constant(0, F32)) for _ in places]
    with k.loop(ceil_div(a.shape[-1], team * steps)) as turn:
        for (row, column), cell in zip(places, cells, strict=True):
            total = cell.get()
            for step in ((turn * team + member) * steps + i for i in range(steps)):
                total = left(row, step).call(Glsl.Fma, right(step, column), total)
            cell.set(total)

    sums = fold_lanes(Var.__add__, [cell.get() for cell in cells], team, 1 if is_transposed(b) else teams)
    elements.write(
        [
            ((*batch, row, column), {core: total}, k.inside((member, 1), (row, rows), (column, columns)))
            for (row, column), total in zip(places, sums, strict=True)
        ]
    )
    return elements
