"""Multiplies two tiles in shared memory with scalar instructions. Each lane keeps a block of the result in registers.

Eight neighbouring lanes either read one vector or eight in a row, so there are no bank conflicts, and the tiles need no
padding. shared_tile.py draws which lane holds which accumulators.
"""

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import divide
from lahar.shaders.codegen.functions import multiply_add, register_type
from lahar.shaders.kernels.gpu.staging import Tile
from lahar.shaders.spirv.language import Builder, Cell


class RegisterTile:
    """The tiles `a` (`height` × `depth`) and `b` (`depth` × `width`), and their matmul.

    Lanes form a grid that is `across` wide. This lane computes the outputs where its `rows` and `columns` cross.
    """

    def __init__(self, k: Builder, height: int, width: int, depth: int, across: int, dtype: DType) -> None:
        self._k, self.a, self.b = k, Tile.of(k, height, depth, dtype), Tile.of(k, depth, width, dtype)
        (row, column), run = divide(k.lane, across), self.b.run
        self.rows = [start + row for start in range(0, height, k.lanes // across)]
        self.columns = [start + run * column + j for start in range(0, width, run * across) for j in range(run)]

    def accumulators(self) -> list[list[Cell]]:
        """Returns new accumulators, set to zero, for this lane's rows and columns."""
        zero = self._k.constant(0, register_type(self.a.dtype))
        return [[self._k.cell(zero) for _ in self.columns] for _ in self.rows]

    def multiply(self, accumulators: list[list[Cell]]) -> None:
        """Adds a @ b to the accumulators, a vector's worth of k in each iteration. The caller places the barriers."""
        run = self.a.run
        with self._k.loop(self.a.columns // run) as iteration:
            totals = [[accumulator.get() for accumulator in row] for row in accumulators]
            a_vectors = [self.a[row, iteration * run] for row in self.rows]
            for component in range(run):
                b_values = [b for column in self.columns[::run] for b in self.b[iteration * run + component, column]]
                totals = [
                    [multiply_add(a[component], b, total) for b, total in zip(b_values, row_totals, strict=True)]
                    for a, row_totals in zip(a_vectors, totals, strict=True)
                ]
            for row, row_totals in zip(accumulators, totals, strict=True):
                for accumulator, total in zip(row, row_totals, strict=True):
                    accumulator.set(total)
