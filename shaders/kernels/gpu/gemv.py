"""GEMV (matrix-vector multiplication) for real GPUs, and any matmul with only a few rows, as in LLM decoding.

Each element of B is used about once, so memory bandwidth is the limit and shared-memory tiles would not help. A team of
lanes splits K for a few columns, and adds up its accumulators at the end. Teams are laid out so that loads coalesce.
With 2 teams of 2 lanes, an element of B is read by lane:

             B row-major                 B column-major
           team 0    team 1              team 0  team 1
         +---------+---------+           +-------+-------+
      K  | 0 0 0 0 | 1 1 1 1 |        K  |  0 0  |  2 2  |    Each line is a run of K:
      |  | 2 2 2 2 | 3 3 3 3 |        |  |  1 1  |  3 3  |    4 rows of B on the left,
      v  | 0 0 0 0 | 1 1 1 1 |        v  |  0 0  |  2 2  |    one 16-byte load on the right.
         |   ...   |   ...   |           |  ...  |  ...  |

A lane holds an accumulator for each of its columns in each of `height` rows. Quantized weights are dequantized in
registers.
"""

from lahar.graphs.ir.sizes import ceil_div, divide
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.matmul import is_dequantized
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import multiply_add, register_type
from lahar.shaders.kernels.gpu.staging import is_transposed, reader
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce

LANES = 128
"""The size of a workgroup, which is the largest that Vulkan guarantees."""


def gemv(spec: KernelSpec, height: int, team: int) -> Elements:
    """A workgroup computes `height` rows, and `team` lanes share each column."""
    core, vector_width = spec.step.core, spec.target.vector_width
    assert core is not None
    (a, b), (rows, columns), teams = core.inputs, core.shape[-2:], LANES // team
    # Whichever way B lies, a lane loads 16 bytes of it and the next lane the next 16. That is 32 weights of 4 bits.
    k_per_lane, columns_per_lane = (
        (32 if is_dequantized(b) else vector_width, 2) if is_transposed(b) else (4, vector_width)
    )
    tile = start_tile(spec, height, teams * columns_per_lane, LANES, subgroups=spec.target.subgroup > 1)
    elements, batch, k = tile.elements, tile.batch, tile.elements.k
    team_index, lane_in_team = divide(k.lane, team) if is_transposed(b) else divide(k.lane, teams)[::-1]
    top, left = tile.row * height, (tile.column * teams + team_index) * columns_per_lane
    outputs = [(top + i, left + j) for i in range(height) for j in range(columns_per_lane)]

    given: list[dict[Value, Var]] = [{} for _ in outputs]
    for matmul in spec.step.matmuls:
        read_a, read_b = reader(elements, a, batch, -1), reader(elements, matmul.inputs[1], batch, -2)
        accumulators = [k.cell(k.constant(0, register_type(core.dtype))) for _ in outputs]
        with k.loop(ceil_div(a.shape[-1], team * k_per_lane)) as iteration:
            for (row, column), accumulator in zip(outputs, accumulators, strict=True):
                total = accumulator.get()
                for index in ((iteration * team + lane_in_team) * k_per_lane + i for i in range(k_per_lane)):
                    total = multiply_add(read_a(row, index), read_b(index, column), total)
                accumulator.set(total)
        totals = all_reduce(Var.__add__, [each.get() for each in accumulators], team, 1 if is_transposed(b) else teams)
        for own, total in zip(given, totals, strict=True):
            own[matmul] = total

    # Every lane of a team has the totals, and the first writes them.
    elements.write(
        [
            ((*batch, row, column), own, k.inside((lane_in_team, 1), (row, rows), (column, columns)))
            for (row, column), own in zip(outputs, given, strict=True)
        ]
    )
    return elements
