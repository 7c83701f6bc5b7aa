"""Emits the instructions of SPV_KHR_cooperative_matrix, which are the tensor cores'. Matrices are SPIR-V ids.

Both operands lie in shared memory with K along their rows, so B is transposed there. A lane wants neighbouring values
of k, and would otherwise read them two bytes at a time.
"""

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Size
from lahar.shaders.kernels.gpu.staging import Tile
from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import F32, Capability, Op, Scope, Storage
from lahar.shaders.spirv.language import Builder
from lahar.shaders.spirv.workgroup import Shared

SPEEDUP = 4
"""About how many times as fast a kernel on tensor cores is as one with scalar instructions."""


def pitch(columns: int, dtype: DType) -> int:
    """Returns the vectors in a padded row. One vector of padding puts neighbouring rows on different banks."""
    return columns * dtype.itemsize // 16 + 1


def padded_tile(shared: Shared, start: Size, rows: int, columns: int, dtype: DType) -> Tile:
    return Tile(rows, columns, dtype, pitch(columns, dtype), shared, start)


class Matrices:
    """Emits cooperative-matrix instructions. Make it before any `Shared`, since it changes the memory model."""

    def __init__(self, k: Builder) -> None:
        assert k.target.matrices
        self._k, module, (m, n, depth) = k, k.module, k.target.matrices
        module.capabilities |= {Capability.CooperativeMatrix, Capability.Float16, Capability.VulkanMemoryModel}

        def matrix_type(bits: int, *shape_and_use: int) -> int:
            words = map(module.word, (Scope.Subgroup, *shape_and_use))
            return module.type(Op.TypeCooperativeMatrix, module.type(Op.TypeFloat, bits), *words)

        self._a_type = matrix_type(16, m, depth, assembler.MATRIX_A)
        self._b_type = matrix_type(16, depth, n, assembler.MATRIX_B)
        self._c_type = matrix_type(32, m, n, assembler.MATRIX_ACCUMULATOR)

    def accumulator(self) -> int:
        """Returns a new variable that holds an m × n matrix of fp32 zeros."""
        k, variable = self._k, self._k.module.variable(Storage.Function, self._c_type)
        k.statement(Op.Store, variable, k.pure(Op.CompositeConstruct, self._c_type, k.constant(0, F32).id))
        return variable

    def load_a(self, tile: Tile, row: Size, index: Size) -> int:
        return self._load(self._a_type, tile, row, index, assembler.ROW_MAJOR)

    def load_b(self, tile: Tile, column: Size, index: Size) -> int:
        return self._load(self._b_type, tile, column, index, assembler.COLUMN_MAJOR)

    def multiply_add(self, accumulator: int, a: int, b: int) -> None:
        """Adds a @ b to the accumulator. This is the tensor-core (MMA) instruction."""
        self._set(accumulator, Op.CooperativeMatrixMulAdd, a, b, self._get(accumulator))

    def scale(self, accumulators: list[int], factors: Tile, column: int) -> None:
        """Multiplies each accumulator, element by element, by the fp32 matrix that starts at `column` of `factors`."""
        loaded = self._load(self._c_type, factors, 0, column, assembler.ROW_MAJOR)
        for accumulator in accumulators:
            self._set(accumulator, Op.FMul, self._get(accumulator), loaded)

    def store(self, accumulator: int, tile: Tile, column: int) -> None:
        """Stores an accumulator in a tile.

        That is the only way to its elements, as Vulkan does not say who holds which.
        """
        k, pointer = self._k, tile.shared.pointer(tile.position(0, column))
        layout = k.module.word(assembler.ROW_MAJOR), k.module.word(tile.pitch), *tile.shared.access
        k.statement(Op.CooperativeMatrixStore, pointer, self._get(accumulator), *layout)

    def _load(self, type_: int, tile: Tile, row: Size, column: Size, order: int) -> int:
        k, pointer = self._k, tile.shared.pointer(tile.position(row, column))
        layout = k.module.word(order), k.module.word(tile.pitch), *tile.shared.access
        return k.emit(Op.CooperativeMatrixLoad, type_, pointer, *layout)

    def _get(self, accumulator: int) -> int:
        return self._k.emit(Op.Load, self._c_type, accumulator)

    def _set(self, accumulator: int, op: Op, *operands: int) -> None:
        self._k.statement(Op.Store, accumulator, self._k.emit(op, self._c_type, *operands))
