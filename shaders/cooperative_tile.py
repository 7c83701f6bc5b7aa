"""Products of half floats on a GPU's matrix units. Each subgroup keeps a block of cooperative matrices of sums."""

from itertools import product

from lahar.graphs.sizes import Size, ceil_div, divide
from lahar.shaders import spirv
from lahar.shaders.elements import Elements, Job
from lahar.shaders.functions import to_halves
from lahar.shaders.language import Builder, Var
from lahar.shaders.products import start_tile
from lahar.shaders.sharing import Shared, barrier
from lahar.shaders.slabs import fetch
from lahar.shaders.spirv import F32, U32, Capability, Op, Scope, Storage


def cooperative_tile(job: Job, height: int, width: int, depth: int, down: int, across: int) -> Elements:
    """The tile is shared among `down` by `across` subgroups."""
    core, target = job.step.core, job.target
    assert core and target.matrices
    (a, b), (rows, columns), (m, n, step) = core.inputs, core.shape[-2:], target.matrices
    lanes = down * across * target.subgroup
    elements, batch, tile_row, tile_column = start_tile(job, height, width, lanes, subgroups=True)
    k, top, left = elements.k, tile_row * height, tile_column * width
    matrices, turns = _Matrices(k), ceil_div(a.shape[-1], depth)
    team, lane = divide(k.lane, target.subgroup)
    my_rows = [team // across * (height // down) + i for i in range(0, height // down, m)]
    my_columns = [team % across * (width // across) + j for j in range(0, width // across, n)]

    # A vector holds eight halves. One more in each row puts the rows of a matrix on different banks.
    left_pitch, right_pitch = depth // 8 + 1, width // 8 + 1
    lefts, rights = Shared(k, U32, height * left_pitch, 4), Shared(k, U32, depth * right_pitch, 4)
    sums = {place: matrices.zeros() for place in product(my_rows, my_columns)}
    with k.loop(turns + 1) as turn:
        start = k.clamp(turn, turns) * depth
        next_lefts = fetch(elements, a, (*batch, top, start), -1, (height, depth), 8)
        next_rights = fetch(elements, b, (*batch, start, left), -2, (depth, width), 8)
        with k.when(k.index(turn) > 0):
            for inner in range(0, depth, step):
                xs = {i: matrices.load(matrices.left, lefts, left_pitch, i, inner) for i in my_rows}
                ys = {j: matrices.load(matrices.right, rights, right_pitch, inner, j) for j in my_columns}
                for (i, j), total in sums.items():
                    matrices.add_product(total, xs[i], ys[j])
        barrier(k)
        next_lefts.put(lefts, left_pitch, _halves)
        next_rights.put(rights, right_pitch, _halves)
        barrier(k)

    # Nobody knows which lane holds which sum, so they reach the epilogue through shared memory.
    area = m * n // 4
    results = Shared(k, F32, down * across * area, 4)
    for (i, j), total in sums.items():
        matrices.store(total, results, team * area, n // 4)
        barrier(k)
        for number in (first + lane for first in range(0, area, target.subgroup)):
            with k.when(k.inside((number, area))):
                row, column = top + i + number // (n // 4), left + j + number % (n // 4) * 4
                elements.write(
                    [
                        ((*batch, row, column + c), {core: x}, k.inside((row, rows), (column + c, columns)))
                        for c, x in enumerate(results[team * area + number])
                    ]
                )
        barrier(k)
    return elements


def _halves(values: list[Var]) -> list[Var]:
    return [to_halves(*values[start : start + 2]) for start in range(0, len(values), 2)]


class _Matrices:
    """The instructions of SPV_KHR_cooperative_matrix. A matrix of sums is a variable."""

    def __init__(self, k: Builder) -> None:
        assert k.target.matrices
        self._k, module, (m, n, depth) = k, k.module, k.target.matrices
        module.capabilities |= {Capability.CooperativeMatrix, Capability.Float16, Capability.VulkanMemoryModel}

        def kind(bits: int, *shape_and_use: int) -> int:
            words = map(module.word, (Scope.Subgroup, *shape_and_use))
            return module.type(Op.TypeCooperativeMatrix, module.type(Op.TypeFloat, bits), *words)

        self.left, self.right = kind(16, m, depth, spirv.MATRIX_LEFT), kind(16, depth, n, spirv.MATRIX_RIGHT)
        self._sums, self._layout = kind(32, m, n, spirv.MATRIX_SUMS), module.word(spirv.ROW_MAJOR)

    def zeros(self) -> int:
        k, variable = self._k, self._k.module.variable(Storage.Function, self._sums)
        k.statement(Op.Store, variable, k.pure(Op.CompositeConstruct, self._sums, k.constant(0, F32).id))
        return variable

    def load(self, kind: int, shared: Shared, pitch: int, row: Size, column: Size) -> int:
        pointer, stride = shared.pointer(row * pitch + column // 8), self._k.module.word(pitch)
        return self._k.emit(Op.CooperativeMatrixLoad, kind, pointer, self._layout, stride, *shared.access)

    def add_product(self, sums: int, left: int, right: int) -> None:
        k = self._k
        total = k.emit(Op.CooperativeMatrixMulAdd, self._sums, left, right, k.emit(Op.Load, self._sums, sums))
        k.statement(Op.Store, sums, total)

    def store(self, sums: int, shared: Shared, start: Size, pitch: int) -> None:
        k, total = self._k, self._k.emit(Op.Load, self._sums, sums)
        layout = self._layout, k.module.word(pitch), *shared.access
        k.statement(Op.CooperativeMatrixStore, shared.pointer(start), total, *layout)
