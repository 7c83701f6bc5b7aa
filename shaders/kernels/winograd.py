"""Winograd's transforms. A lane takes one tile of one channel, and neighbouring lanes take neighbouring channels.

It loads the tile into registers, and multiplies it by a constant matrix from the left and then from the right. For the
outputs of F(4×4, 3×3):

    x x x x x x
    x x x x x x          t t t t t t          y y y y
    x x x x x x    Aᵀ    t t t t t t     A    y y y y
    x x x x x x   --->   t t t t t t   --->   y y y y
    x x x x x x          t t t t t t          y y y y
    x x x x x x

Every y is then wrong by about 2⁻²⁴ of the tile's magnitude, which is the sum of all |x|. So one huge, infinite or NaN
input would spoil outputs that never read it. The output transform therefore ends with a branch that is seldom taken:

1. An output is *doubtful* if it is tiny beside the magnitude, or if the magnitude is near overflow or past it.
2. Chance makes a few outputs a little too small. The branch is taken only if a tile's are, in all, much too small.
3. There each doubtful output is summed directly from the image, and stored again. That sum is dropped as soon as its
   terms prove so large that it would be little more precise, which for ordinary data takes a channel or two.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product as cartesian_product
from typing import NamedTuple, Self

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Winograd, WinogradInput, WinogradOutput
from lahar.graphs.ir.primitives.winograd import matrices
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import where
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import F32, I32, Glsl, Op
from lahar.shaders.spirv.language import Var

DOUBTFUL_BITS = 11
"""An output is doubtful if its exponent is more than this below that of its tile's magnitude."""

TOLERATED_BITS = 6
"""By how many bits a tile's outputs may be doubtful in all, before the branch is taken.

About one ordinary tile in 300 is worse.
"""

LARGE_TERMS = 2.0**-7
"""A direct sum is dropped once its absolute terms add up to this share of the magnitude."""

OVERFLOWING_EXPONENT = 127 + 124
"""The biased exponent from which the transform's factors, which reach 8, may overflow."""


class _Tile(NamedTuple):
    """One tile of one channel."""

    place: Place
    """The tile's image, row, column and channel among the tiles."""
    exists: Var | None
    results: list[list[Var]]
    magnitude: Var


@dataclass(frozen=True)
class WinogradKernel(KernelConfig):
    name = "winograd"
    primitives = WinogradInput, WinogradOutput

    spread: Spread
    """How the tiles' channels are divided among a workgroup's lanes."""

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(spread(problem.target, 1) if problem.target.subgroup_is_simd else Spread(64, 1))

    def granule(self, spec: KernelSpec) -> int:
        return self.spread.width if spec.target.uniform_pointers else 0

    def build(self, spec: KernelSpec) -> Elements:
        core = spec.step.core
        assert core is not None and isinstance(core.primitive, Winograd)
        source, size, forwards = core.inputs[0], core.primitive.tile, isinstance(core.primitive, WinogradInput)
        _, *counts, channels = (core if forwards else source).shape
        run = (
            self.spread.width if self.spread.interleaved else self.spread.each
        )  # So many channels are loaded together.
        grid = dense((*counts, ceil_div(channels, run) * run))
        elements = Elements(spec, ceil_div(grid.count, self.spread.width), self.spread.lanes)
        k, side, matrix = elements.k, size + 2, matrices(size).inputs if forwards else matrices(size).outputs

        def place(own: Place, i: int, j: int, in_image: bool) -> Place:
            return _pixel(own, size, i, j) if in_image else (i * side + j, *own)

        def transformed(number: Size) -> _Tile:
            own, columns, magnitudes = unravel(number, grid), [], []
            for j in range(side):
                column = [elements.read(source, place(own, i, j, forwards), {}) for i in range(side)]
                columns.append(_times(matrix, column))
                magnitudes.append(reduce(Var.__add__, (x.call(Glsl.FAbs) for x in column)))
            results = [_times(matrix, row) for row in zip(*columns, strict=True)]
            exists = k.inside((number, grid.count), (own[-1], channels))
            return _Tile(own, exists, results, reduce(Var.__add__, magnitudes))

        tiles = {number: transformed(number) for number in self.spread.indices(k.group, k.lane)}
        stores = []
        for i, j, (number, tile) in cartesian_product(range(len(matrix)), range(len(matrix)), tiles.items()):
            at = place(tile.place, i, j, not forwards)
            edges = [] if forwards else list(zip(at[1:3], core.shape[1:3], strict=True))
            stores.append((at, {core: tile.results[i][j]}, k.inside((number, grid.count), (at[-1], channels), *edges)))
        elements.write(stores)
        if not forwards:
            _repair(elements, core, list(tiles.values()))
        return elements


def _pixel(tile: Place, size: int, i: Size, j: Size) -> Place:
    image, down, across, channel = tile
    return image, down * size + i, across * size + j, channel


def _times(matrix: Array, vector: Sequence[Var]) -> list[Var]:
    results = []
    for row in matrix.tolist():
        (first, scale), *rest = [(x, factor) for x, factor in zip(vector, row, strict=True) if factor][::-1]
        total = first if scale == 1 else first * scale
        for x, factor in rest:
            total = x.call(Glsl.Fma, factor, total)
        results.append(total)
    return results


def _repair(elements: Elements, core: Value, tiles: Sequence[_Tile]) -> None:
    """Stores direct sums over the outputs that need them. A lane's tiles differ only in their channel."""
    k, size = elements.k, len(tiles[0].results)
    exponents = [_exponents(core, tile) for tile in tiles]
    needs_repair = []
    for tile, (least, each) in zip(tiles, exponents, strict=True):
        shortfall = least * len(each) - reduce(Var.__add__, (x.call(Glsl.SMin, least) for x in each))
        needs_repair.append(where(tile.exists, shortfall > TOLERATED_BITS, False))

    with k.when(reduce(Var.__or__, needs_repair)):
        masks = [_mask([x < least for x in each]) for least, each in exponents]
        with k.loop(size * size) as number:
            doubtful = [x & ((mask >> k.index(number) & 1) > 0) for x, mask in zip(needs_repair, masks, strict=True)]
            with k.when(reduce(Var.__or__, doubtful)):
                places = [_pixel(tile.place, size, *divide(number, size)) for tile in tiles]
                _sum_directly(elements, core, places, doubtful, [tile.magnitude * LARGE_TERMS for tile in tiles])


def _exponents(core: Value, tile: _Tile) -> tuple[Var, list[Var]]:
    """Returns the least exponent that is not doubtful, and each output's own.

    One past the image's edge gets the least.
    """
    k, size, top = tile.magnitude.k, len(tile.results), _exponent(tile.magnitude)
    least, each = (top < OVERFLOWING_EXPONENT).select(top - DOUBTFUL_BITS, 1 << 16), []
    for i, j in cartesian_product(range(size), repeat=2):
        edges = zip(_pixel(tile.place, size, i, j)[1:3], core.shape[1:3], strict=True)
        each.append(where(k.inside(*edges), _exponent(tile.results[i][j]), least))
    return least, each


def _sum_directly(
    elements: Elements, core: Value, places: Sequence[Place], doubtful: Sequence[Var], limits: Sequence[Var]
) -> None:
    """Stores the sum for each doubtful place, unless its absolute terms pass its limit. A NaN ends a sum early."""
    k, (_, image, filters), (batch, row, column, _) = elements.k, core.inputs, places[0]
    totals, sizes = ([k.cell(k.constant(0, F32)) for _ in places] for _ in range(2))
    counter, channels = k.cell(k.index(0)), filters.shape[0]
    with k.do_while(channels) as again:
        channel = k.symbol(counter.get(), channels, varying=False)
        for i, j in cartesian_product(range(3), repeat=2):
            pixel = elements.read(image, (batch, row + i, column + j, channel), {})
            for place, total, size in zip(places, totals, sizes, strict=True):
                term = pixel * elements.read(filters, (channel, i, j, place[-1]), {})
                total.set(total.get() + term)
                size.set(size.get() + term.call(Glsl.FAbs))
        counter.set(k.index(channel + 1))

        needed = [x & ~(limit < size.get()) for x, limit, size in zip(doubtful, limits, sizes, strict=True)]
        unfinished = [x & (total.get() <= math.inf) for x, total in zip(needed, totals, strict=True)]
        goes_on = reduce(Var.__or__, unfinished) & (k.index(channel + 1) < k.index(channels))
        with k.when(~goes_on):  # Inside the loop, since lanes leave it at different times.
            for place, total, wanted in zip(places, totals, needed, strict=True):
                elements.write([(place, {core: total.get()}, wanted)])
        again(goes_on)


def _mask(bits: Sequence[Var]) -> Var:
    return reduce(Var.__or__, (bit.select(bit.k.index(1 << number), 0) for number, bit in enumerate(bits)))


def _exponent(x: Var) -> Var:
    """Returns a float's biased exponent, which is 0 for zero, and 255 for an infinity or NaN."""
    return x.k.op(Op.Bitcast, I32, x) >> 23 & 255
