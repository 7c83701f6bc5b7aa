"""One level of a merge sort, by rank. A lane takes one key, counts the keys that go before it, and stores it there.

    runs of a block    [ 1 4 7 9 ]  [ 2 4 5 8 ]  [ 0 3 4 6 ]      The lane that holds the second run's 4 searches
    keys before it       ─┴─┘         ┘             ─┴─┘           each run by bisection: 2 + 1 + 2, so its rank is 5.

Among equal keys the earlier goes first, so ranks are distinct and the sort is stable. Lanes share nothing, so there is
no barrier. With runs of one, it is a sort by counting.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.dtypes import extremes
from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Merge
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.language import Var


def merge_of(step: Step) -> tuple[Merge, Value]:
    """Returns the step's primitive, and its keys."""
    result = step.result
    assert isinstance(result.primitive, Merge)
    return result.primitive, result.inputs[0]


def block_length(problem: Problem) -> int:
    """Returns the most keys that one block has."""
    merge, keys = merge_of(problem.step)
    return problem.sizes(merge.blocks(keys.shape[-1])[1])


def store_sorted(
    elements: Elements, spec: KernelSpec, line: Place, block: Size, rank: Size, key: Var, source: Size
) -> None:
    """Stores a key at its rank in its block, if that is kept, and with it the payload that lay at `source`."""
    (merge, keys), k, result = merge_of(spec.step), elements.k, spec.step.result
    kept = merge.blocks(keys.shape[-1])[1] if merge.keep is None else merge.keep
    with k.when(k.inside((rank, kept), (block * kept + rank, result.shape[-1]))):
        for output in spec.step.results:
            value = key
            if output.primitive.result_index:
                value, real = elements.read(result.inputs[1], (*line, source), {}), k.inside((source, keys.shape[-1]))
                value = value if real is None else real.select(value, 0)
            elements.store(output, (*line, block * kept + rank), value)


def read_key(elements: Elements, keys: Value, line: Place, index: Size) -> Var:
    """Reads a key of a line. Past the end of the line, it gives the highest possible key."""
    key, real = elements.read(keys, (*line, index), {}), elements.k.inside((index, keys.shape[-1]))
    return key if real is None else real.select(key, extremes(keys.dtype)[1])


@dataclass(frozen=True)
class MergeByRank(KernelConfig):
    name = "merge_by_rank"
    primitives = (Merge,)

    lanes: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(64)

    def cost(self, problem: Problem) -> float:
        """Counts the keys that a lane may have to compare its own with."""
        return block_length(problem)

    def build(self, spec: KernelSpec) -> Elements:
        merge, keys = merge_of(spec.step)
        *batch, length = keys.shape
        blocks, width = merge.blocks(length)
        grid = dense((*batch, blocks, width))
        elements = Elements(spec, ceil_div(grid.count, self.lanes), self.lanes)
        k, number = elements.k, elements.k.group * self.lanes + elements.k.lane
        *rest, block, offset = unravel(k.clamp(number, grid.count), grid)
        line, mine = tuple(rest), block * width + offset
        key, rank = read_key(elements, keys, line, mine), k.cell(k.index(0))

        def goes_before(index: Size, in_run: Var | None) -> Var:
            other = read_key(elements, keys, line, index)
            before = (other < key) | (other.equals(key) & (k.index(index) < k.index(mine)))
            return before if in_run is None else before & in_run

        with k.loop(merge.fan_in or ceil_div(length, merge.run)) as run:
            start, found = block * width + run * merge.run, k.index(0)
            for step in reversed([1 << power for power in range(merge.run.bit_length())]):
                probe = k.symbol(found + (step - 1), 2 * merge.run) if merge.run > 1 else 0
                found = goes_before(start + probe, k.inside((probe, merge.run))).select(found + step, found)
            rank.set(rank.get() + found)

        with k.when(k.inside((number, grid.count))):
            store_sorted(elements, spec, line, block, k.symbol(rank.get(), width), key, mine)
        return elements
