"""The first level of a sort on a GPU: a workgroup sorts one block in shared memory, with a bitonic network.

    span 2      ↑  ↓  ↑  ↓      In each stage, a lane compares and swaps pairs that lie `stride` apart, upwards or
    span 4      ↑↑↑↑  ↓↓↓↓      downwards according to the span that they are in. The stride halves down to 1, and
    span 8      ↑↑↑↑↑↑↑↑↑↑      then the span doubles.

A key carries its place in the block, which breaks ties and so makes the sort stable. The payload is fetched from that
place at the end.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Merge
from lahar.graphs.passes.lowering.sort import BITONIC_BLOCK
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.merge import block_length, merge_of, read_key, store_sorted
from lahar.shaders.spirv.assembler import I32
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import Shared, barrier

LANES = 128


@dataclass(frozen=True)
class BitonicSort(KernelConfig):
    name = "bitonic_sort"
    primitives = (Merge,)
    families = ("gpu",)

    size: int
    """A power of two, from 256 up, that holds a block."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return merge_of(problem.step)[0].run == 1 and block_length(problem) <= BITONIC_BLOCK

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(256 if block_length(problem) <= 256 else BITONIC_BLOCK)

    def cost(self, problem: Problem) -> float:
        """Returns a constant: the network takes as long as comparing each key with this many others."""
        return 64

    def build(self, spec: KernelSpec) -> Elements:
        (merge, keys), size = merge_of(spec.step), self.size
        blocks, width = merge.blocks(keys.shape[-1])
        grid = dense((*keys.shape[:-1], blocks))
        elements = Elements(spec, grid.count, LANES)
        k, (*rest, block) = elements.k, unravel(elements.k.group, grid)
        line, shared, places = tuple(rest), Shared(k, keys.dtype, size), Shared(k, I32, size)
        for place in (first + k.lane for first in range(0, size, LANES)):
            shared[place], places[place] = [read_key(elements, keys, line, block * width + place)], [k.index(place)]
        barrier(k)

        spans, strides, levels = k.cell(k.index(2)), k.cell(k.index(1)), size.bit_length() - 1
        with k.loop(levels * (levels + 1) // 2):
            span, stride = spans.get(), strides.get()
            for pair in (k.index(first + k.lane) for first in range(0, size // 2, LANES)):
                _compare_and_swap(shared, places, pair + (pair & -stride), stride, span, size)
            barrier(k)
            spans.set(stride.equals(1).select(span * 2, span))
            strides.set(stride.equals(1).select(span, stride >> 1))

        for first in range(0, min(size, merge.keep) if isinstance(merge.keep, int) else size, LANES):
            rank = first + k.lane
            source = block * width + k.symbol(places[rank][0], size)
            store_sorted(elements, spec, line, block, rank, shared[rank][0], source)
        return elements


def _compare_and_swap(keys: Shared, places: Shared, first: Var, stride: Var, span: Var, size: int) -> None:
    low, high = first.k.symbol(first, size), first.k.symbol(first + stride, size)
    (a,), (b,), (i,), (j,) = keys[low], keys[high], places[low], places[high]
    swap = ((b < a) | (a.equals(b) & (j < i))).equals((first & span).equals(0))
    keys[low], keys[high] = [swap.select(b, a)], [swap.select(a, b)]
    places[low], places[high] = [swap.select(j, i)], [swap.select(i, j)]
