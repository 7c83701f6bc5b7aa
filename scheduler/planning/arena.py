"""Packs tensors into an arena, so that those whose lifetimes overlap do not. Only arithmetic: no device is touched."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

DENSE = 48
"""If the average tensor overlaps more lifetimes than this, listing the overlaps costs more than it saves."""

PLACEMENTS = 4096
"""A small graph gets more than 16 attempts, until this many tensors have been placed in all. That takes some ms."""


GOOD_ENOUGH = 1.02
"""The search ends at a packing that is within this factor of the peak."""


class Lifetime(NamedTuple):
    """The first and the last step during which a tensor exists."""

    first: int
    last: int


def peak_bytes(lifetimes: Sequence[Lifetime], sizes: Iterable[int]) -> int:
    """Returns the most bytes alive at one step, which no packing can beat."""
    changes = [0] * (2 + max((last for _, last in lifetimes), default=0))
    for (first, last), size in zip(lifetimes, sizes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    return max(accumulate(changes))


class Packer:
    """Packs one set of lifetimes, for any sizes. It finds which lifetimes overlap only once."""

    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        self.lifetimes = lifetimes
        self._by_birth = sorted(range(len(lifetimes)), key=lambda tensor: lifetimes[tensor].first)
        self._overlaps = self._find_overlaps()

    def pack(self, sizes: Sequence[int], block: int) -> list[int]:
        """Returns an offset for each tensor. No tensor crosses a multiple of `block`."""
        if self._overlaps is None:
            return self._sweep(sizes, block)
        order = sorted(self._by_birth, key=lambda tensor: -sizes[tensor])
        best, least, peak = [0] * len(sizes), None, peak_bytes(self.lifetimes, sizes)
        # Largest first is usually perfect. Where it is not, the tensor that sticks out gets to choose earlier.
        # That can go in circles, so every few attempts start afresh, from sizes that are a little shaken.
        # Each order is tried from the bottom up, and then from both ends.
        shake = Random(0).uniform
        for attempt in range(1, max(16, PLACEMENTS // max(len(sizes), 1)) + 1):
            offsets = self._place(order, sizes, block, peak if attempt % 2 == 0 and peak <= block else 0)
            top = max((offsets[tensor] + sizes[tensor] for tensor in order), default=0)
            if least is None or top < least:
                best, least = [offsets[tensor] for tensor in range(len(sizes))], top
            if least <= peak * GOOD_ENOUGH:
                break
            if attempt % 2:
                continue
            if attempt % 8 or attempt < 16:
                order.sort(key=lambda tensor: offsets[tensor] + sizes[tensor] <= peak * GOOD_ENOUGH)
            else:
                order.sort(key=lambda tensor: -sizes[tensor] * shake(0.2, 1))
        return best

    def _place(self, order: Sequence[int], sizes: Sequence[int], block: int, ceiling: int) -> dict[int, int]:
        """Gives each tensor in turn the lowest free offset.

        A tensor that cannot start at 0 is placed against `ceiling` if it can be, which leaves one wide gap below it.
        """
        assert self._overlaps is not None
        offsets: dict[int, int] = {}
        for tensor in order:
            taken = sorted((offsets[other], sizes[other]) for other in self._overlaps[tensor] if other in offsets)
            lowest, highest = _first_gap(taken, sizes[tensor], block), ceiling - sizes[tensor]
            rises = 0 < lowest < highest and all(start + length <= highest for start, length in taken)
            offsets[tensor] = highest if rises else lowest
        return offsets

    def _find_overlaps(self) -> list[list[int]] | None:
        """Returns for each tensor the others that are alive with it, or None if there are too many (`DENSE`)."""
        overlaps: list[list[int]] = [[] for _ in self.lifetimes]
        alive: list[int] = []
        allowance = DENSE * len(overlaps)
        for tensor in self._by_birth:
            alive = [other for other in alive if self.lifetimes[other].last >= self.lifetimes[tensor].first]
            if (allowance := allowance - len(alive)) < 0:
                return None
            for other in alive:
                overlaps[tensor].append(other)
                overlaps[other].append(tensor)
            alive.append(tensor)
        return overlaps

    def _sweep(self, sizes: Sequence[int], block: int) -> list[int]:
        """Packs a dense graph, by allocating and freeing in step order from a list of gaps."""
        offsets, gaps = [0] * len(sizes), [(0, 1 << 62)]
        dying = sorted(self._by_birth, key=lambda tensor: -self.lifetimes[tensor].last)
        for tensor in self._by_birth:
            while self.lifetimes[dying[-1]].last < self.lifetimes[tensor].first:
                _give_back(gaps, offsets[dying[-1]], offsets[dying[-1]] + sizes[dying.pop()])
            size = sizes[tensor]
            place = next(i for i, (start, end) in enumerate(gaps) if _within_block(start, size, block) + size <= end)
            start, end = gaps[place]
            offsets[tensor] = offset = _within_block(start, size, block)
            gaps[place : place + 1] = [gap for gap in [(start, offset), (offset + size, end)] if gap[0] < gap[1]]
        return offsets


def _within_block(offset: int, size: int, block: int) -> int:
    """Returns `offset`, or the start of the next block if a tensor of this size would cross into it."""
    return offset if offset % block + size <= block else offset + block - offset % block


def _first_gap(taken: Iterable[tuple[int, int]], size: int, block: int) -> int:
    offset = 0
    for start, length in taken:
        if offset + size <= start:
            break
        offset = _within_block(max(offset, start + length), size, block)
    return offset


def _give_back(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start:
        first, start = first - 1, gaps[first - 1][0]
    if last < len(gaps) and gaps[last][0] == end:
        last, end = last + 1, gaps[last][1]
    gaps[first:last] = [(start, end)]
