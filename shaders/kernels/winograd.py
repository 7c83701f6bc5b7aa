"""Winograd's transforms. A lane takes one tile of one channel, and neighbouring lanes take neighbouring channels.

It loads the tile into registers, and multiplies it by a constant matrix from the left and then from the right. For the
outputs of F(4×4, 3×3):

    x x x x x x
    x x x x x x          t t t t t t          y y y y
    x x x x x x    Aᵀ    t t t t t t     A    y y y y
    x x x x x x   --->   t t t t t t   --->   y y y y
    x x x x x x          t t t t t t          y y y y
    x x x x x x
"""

from collections.abc import Sequence
from itertools import product as combinations

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Winograd, WinogradInput
from lahar.graphs.ir.primitives.winograd import matrices
from lahar.graphs.ir.sizes import ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec, Place, unravel
from lahar.shaders.codegen.spread import Spread
from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var


def winograd(spec: KernelSpec, share: Spread) -> Elements:
    core = spec.step.core
    assert core is not None and isinstance(core.primitive, Winograd)
    (source,), tile, forwards = core.inputs, core.primitive.tile, isinstance(core.primitive, WinogradInput)
    _, *tiles, channels = (core if forwards else source).shape
    run = share.width if share.interleaved else share.each  # So many channels are loaded together.
    grid = dense((*tiles, ceil_div(channels, run) * run))
    elements = Elements(spec, ceil_div(grid.count, share.width), share.lanes)
    k, side, matrix = elements.k, tile + 2, matrices(tile).inputs if forwards else matrices(tile).outputs

    def place(number: Place, i: int, j: int, in_image: bool) -> Place:
        image, down, across, channel = number
        return (image, down * tile + i, across * tile + j, channel) if in_image else (i * side + j, *number)

    results, numbers = {}, [(n, unravel(n, grid)) for n in share.indices(k.group, k.lane)]
    for _, own in numbers:
        columns = [[elements.read(source, place(own, i, j, forwards), {}) for i in range(side)] for j in range(side)]
        rows = zip(*(_times(matrix, column) for column in columns), strict=True)
        results[own] = [_times(matrix, row) for row in rows]

    stores = []
    for i, j, (number, own) in combinations(range(len(matrix)), range(len(matrix)), numbers):
        at = place(own, i, j, not forwards)
        edges = [] if forwards else list(zip(at[1:3], core.shape[1:3], strict=True))
        stores.append((at, {core: results[own][i][j]}, k.inside((number, grid.count), (own[-1], channels), *edges)))
    elements.write(stores)
    return elements


def _times(matrix: Array, vector: Sequence[Var]) -> list[Var]:
    results = []
    for row in matrix.tolist():
        (first, scale), *rest = [(x, factor) for x, factor in zip(vector, row, strict=True) if factor][::-1]
        total = first if scale == 1 else first * scale
        for x, factor in rest:
            total = x.call(Glsl.Fma, factor, total)
        results.append(total)
    return results
