"""Tiles in shared memory for the GPU matmul and attention kernels, and how they are filled.

A workgroup loads a tile of each operand from global memory once, and all its lanes then read it. The loads for the next
tile are in flight while this one is multiplied:

                     fetch()                  its result, when called
    global memory ------------> registers ---------------------------> shared memory
                    coalesced   (a share per lane)

Every access to shared memory is 16 bytes wide: four floats or words, or eight fp16 values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lahar.graphs.ir.dtypes import E8M0, DType
from lahar.graphs.ir.layout import Layout, is_transposed
from lahar.graphs.ir.primitives import Map, MatMul, Pad
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import Step, is_free
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized, matrices_of
from lahar.shaders.codegen.elements import Elements
from lahar.shaders.codegen.functions import pack_fp16, unpack_fp16, where
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.kernels.base import Problem
from lahar.shaders.spirv.assembler import F16, F32, U32, Op
from lahar.shaders.spirv.language import Builder, Var
from lahar.shaders.spirv.prefetch import prefetching
from lahar.shaders.spirv.workgroup import Shared

STAGING = 32
"""Bringing an element into shared memory is taken to cost as much as this many multiply-adds."""


@dataclass(frozen=True)
class Tile:
    """A row-major matrix in shared memory. Indexing it by row and column reads or writes one vector from there on."""

    rows: int
    columns: int
    dtype: DType
    pitch: int
    """How many vectors lie between the starts of two rows."""
    shared: Shared
    start: Size = 0

    @classmethod
    def of(cls, k: Builder, rows: int, columns: int, dtype: DType) -> "Tile":
        pitch = columns * dtype.itemsize // 16
        return cls(rows, columns, dtype, pitch, Shared(k, U32, rows * pitch, 4))

    @property
    def run(self) -> int:
        """How many elements a vector holds."""
        return 16 // self.dtype.itemsize

    def position(self, row: Size, column: Size) -> Size:
        return self.start + row * self.pitch + column // self.run

    def __getitem__(self, place: tuple[Size, Size]) -> list[Var]:
        words = self.shared[self.position(*place)]
        if self.dtype == F16:
            return [unpack_fp16(word, which) for word in words for which in range(2)]
        return [x.k.op(Op.Bitcast, F32, x) if self.dtype == F32 else x.reinterpreted(self.dtype) for x in words]

    def __setitem__(self, place: tuple[Size, Size], values: Sequence[Var]) -> None:
        if self.dtype == F16:
            values = list(map(pack_fp16, values[::2], values[1::2]))
        self.shared[self.position(*place)] = [x.k.op(Op.Bitcast, U32, x) if x.dtype == F32 else x for x in values]


class OperandBlock(NamedTuple):
    """The part of a matmul's operand that fills a tile."""

    matrix: Value
    corner: Place
    k_axis: int
    """The operand's axis of K: -1 for A and -2 for B."""
    tile: Tile
    flipped: bool = False
    """Whether the tile holds the block's transpose."""


def tiled_cost(problem: Problem, height: int, width: int) -> int:
    """Counts a tiled matmul's multiply-adds on the busiest core, for each value of k, with the price of staging."""
    *batch, rows, columns = problem.shape
    tiles = math.prod(batch) * math.ceil(rows / height) * math.ceil(columns / width)
    slowdown = 1 if height * width <= problem.target.tile_area else 4
    return math.ceil(tiles / problem.target.cores) * (height * width + STAGING * (height + width)) * slowdown


def multiplies_fp16(problem: Problem) -> bool:
    """Whether a matmul may stage both its operands as fp16, and has enough rows to gain from that.

    Two operands of bytes are left alone unless fp16 was asked for: tensor cores need not sum integers exactly.
    """
    step, matmul, (a, b) = problem.step, problem.core.primitive, problem.core.inputs
    assert isinstance(matmul, MatMul)
    wanted = problem.target.precision == "fp16" or any(
        x.dtype == F16 for x in toposort([a], step.operands.__contains__)
    )
    return wanted and problem.shape[-2] > GEMV_ROWS and is_fp16(a, step) and (matmul.rounds_weights or is_fp16(b, step))


def is_fp16(operand: Value, step: Step) -> bool:
    """Whether an operand only moves or widens fp16 values or bytes, so that staging it as fp16 loses nothing."""

    def is_source(x: Value) -> bool:
        return x.dtype == F16 or x in step.operands

    def is_exact(x: Value) -> bool:
        if is_source(x):
            return x.dtype == F16 or (x.dtype.itemsize == 1 and x.dtype != E8M0)
        widens = x.primitive == Map("cast") and x.dtype.kind == "f" and x.inputs[0].dtype.itemsize == 1
        return widens or is_free(x) or (isinstance(x.primitive, Pad) and x.primitive.fill == 0)

    return all(map(is_exact, toposort([matrices_of(operand)], is_source)))


def _operand_reader(elements: Elements, matrix: Value, batch: Place, k_axis: int) -> Callable[[Size, Size], Var]:
    """Returns a function that reads a matmul's operand by row and column. `k_axis` is -1 for A and -2 for B.

    Reading past the end of K gives zero, which adds nothing. Past the end of the other axis it gives an arbitrary
    value, since those outputs are never stored.
    """

    def read(row: Size, column: Size) -> Var:
        place = (*batch, row, column)
        return where(elements.k.inside((place[k_axis], matrix.shape[k_axis])), elements.read(matrix, place, {}), 0)

    return read


def fetch(elements: Elements, *parts: OperandBlock) -> Callable[[], None]:
    """Starts loading this lane's share of each part, and returns the function that stores them in their tiles."""
    k = elements.k
    with prefetching(k) as finish:
        shares = [_load_lane_vectors(elements, part) for part in parts]

    def store() -> None:
        finish()
        for part, (vectors, count) in zip(parts, shares, strict=True):
            with k.when(k.inside((k.lane, count))):  # A small tile leaves some lanes with nothing to do.
                for place, values in vectors.items():
                    part.tile[place] = values

    return store


def _load_lane_vectors(elements: Elements, part: OperandBlock) -> tuple[dict[tuple[Size, Size], list[Var]], int]:
    """Loads this lane's vectors. Returns them by their places in the tile, and how many blocks the tile is loaded in.

    The loads coalesce: neighbouring lanes load neighbouring bytes. For that, a matrix that lies the other way than its
    tile is loaded in small blocks, which are transposed in registers.
    """
    k, tile, (*batch, top, left) = elements.k, part.tile, part.corner
    read = _operand_reader(elements, part.matrix, tuple(batch), part.k_axis)
    across = is_transposed(part.matrix) != part.flipped
    per_load = max(k.target.vector_width, tile.run)
    if is_dequantized(part.matrix):  # Up to 32 codes make one load and share one scale, if that leaves no lane idle.
        most = 32 if tile.dtype == F16 and not across else 8
        per_load = max(min(tile.rows * tile.columns // k.lanes, tile.columns, most), 8)
    if across:  # Whole vectors both ways might give all the work to a few lanes.
        per_load = min(1 << max(tile.rows * tile.columns // (tile.run * k.lanes), 2).bit_length() - 1, per_load)
    height, width = (per_load, tile.run) if across else (1, max(per_load, tile.run))
    blocks = Layout((1, 0) if across else (0, 1), (tile.rows // height, tile.columns // width))
    vectors = {}
    for start in range(0, int(blocks.count), k.lanes):
        block_row, block_column = unravel((start + k.lane) % blocks.count, blocks)
        for row in (block_row * height + i for i in range(height)):
            for column in (block_column * width + j for j in range(0, width, tile.run)):
                places = [(column + j, row) if part.flipped else (row, column + j) for j in range(tile.run)]
                vectors[row, column] = [read(top + i, left + j) for i, j in places]
    return vectors, int(blocks.count)
