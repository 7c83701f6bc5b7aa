"""Sorts a program's runs into buckets of sizes, each of which shares one plan.

The sizes of the first run have a bucket to themselves, so a model that only ever sees one shape pays nothing. A size
is widened once it has been seen to vary:

    65                                                                   128     an octave,
    |-----------------|----------------------|----------------------------|      cut into parts of equal ratio
                     81                    102

Each octave is cut into the fewest parts that keep the arena within `MOST_GROWTH` of what any run in it needs. That is
three if the arena grows in step with the size, and more if it grows with the square. Powers of two are the sizes that
people use most, and as the tops of their buckets they waste nothing. A size that the arena hardly depends on, such as
the length of a pooled KV cache, gets one bucket for many octaves.

A program that appends to a state takes a bucket from its first run, since no two of its runs are alike.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

from lahar.graphs.ir.bucket import Bucket, Interval
from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.primitives import Movement
from lahar.graphs.ir.sizes import LARGEST_SIZE, Size, Sizes, Symbol, product, symbols, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.planning.arena import Lifetime, peak_bytes
from lahar.scheduler.planning.schedule import Schedule

MOST_GROWTH = 1.28
"""The most by which a bucket's arena may exceed what its smallest run needs. Packing may add a further 2%."""

MOST_CACHED = 256
"""The most octaves that are remembered, and the most buckets in each. A forgotten bucket is worked out again."""

Ranges: TypeAlias = tuple[Interval, ...]
"""A bucket as a key: the range of each free size, in the program's order."""


def exactly(sizes: Sizes) -> Ranges:
    """Returns the bucket that holds these sizes and no others."""
    return tuple((value, value) for value in sizes.values.values())


class Footprint(NamedTuple):
    """How a program's memory and work depend on its free sizes."""

    lifetimes: list[Lifetime]
    bytes: list[Size]
    """The size of each tensor in the arena."""
    pools: dict[Symbol, int]
    """For each symbol that counts a pool's rows, the bytes of the longest such row. A pool is no part of the arena."""
    grows: bool
    """Whether the program appends to a state, so that its next run is sure to have other sizes."""
    costly: frozenset[Symbol]
    """The symbols that set an amount of memory or of work. The others, such as a slice's start, need no bound."""


def footprint(trace: Trace, schedule: Schedule, layouts: Mapping[Value, Layout]) -> Footprint:
    """Collects from a scheduled program what choosing its buckets needs."""
    pools: dict[Symbol, int] = {}
    for pool in trace.pooling.pools.values() if trace.pooling else ():
        for symbol in symbols(pool.shape[0]):
            pools[symbol] = max(pools.get(symbol, 1), traced_value(product(pool.shape[1:])) * pool.dtype.itemsize)
    tensors = [x for x in schedule.lifetimes if not (x.shape and symbols(x.shape[0]) & pools.keys())]
    values = [x for step in schedule.steps for x in (*step.members, *step.operands)]
    extents = {size for x in values for size in x.shape}
    extents.update(size for x in values if not isinstance(x.primitive, Movement) for size in x.primitive.sizes)
    return Footprint(
        lifetimes=[schedule.lifetimes[x] for x in tensors],
        bytes=[layouts[x].count * x.dtype.itemsize for x in tensors],
        pools=pools,
        grows=bool(trace.pooling and any(trace.pooling.appends)),
        costly=frozenset().union(*map(symbols, extents)).difference(pools),
    )


class Buckets:
    """One program's buckets, which are made as its runs bring new sizes."""

    _first: tuple[int, ...] = ()
    """The sizes of the first run."""

    def __init__(self, footprint: Footprint, target: Target) -> None:
        self._target, (self._lifetimes, self._bytes, self._pools, self._grows, self._costly) = target, footprint
        self._varying: set[int] = set()
        self._made: dict[tuple[int, ...], list[Ranges]] = {}
        """The buckets so far, by their octaves."""

    def around(self, sizes: Sizes) -> Ranges:
        """Returns the bucket for a run. The host records no commands, and so gains nothing from a wide bucket."""
        if not sizes.values:
            return ()
        if not self._target.runs_kernels:
            return exactly(sizes)
        octaves = tuple([(value - 1).bit_length() for symbol, value in sizes.values.items() if symbol in self._costly])
        for ranges in self._made.get(octaves, ()):
            for value, (low, high) in zip(sizes.values.values(), ranges, strict=True):
                if not low <= value <= high:
                    break
            else:
                return ranges
        if len(self._made) > MOST_CACHED:
            self._made.clear()
        made = self._made.setdefault(octaves, [])
        made.append(self._make(sizes))
        del made[:-MOST_CACHED]
        return made[-1]

    def _make(self, sizes: Sizes) -> Ranges:
        """Returns the widest bucket around these sizes that is narrow enough. Only sizes that have varied widen."""
        values = tuple(sizes.values.values())
        self._first = self._first or values
        if values == self._first and not self._grows:
            return exactly(sizes)
        ranges, widened = list(exactly(sizes)), []
        for place, (symbol, value) in enumerate(sizes.values.items()):
            if self._grows or value != self._first[place]:
                self._varying.add(place)
            if symbol in self._pools:
                ranges[place] = self._rows(value, self._pools[symbol])
            elif place in self._varying and symbol in self._costly:
                widened.append(place)
            elif place in self._varying:
                ranges[place] = 0, LARGEST_SIZE
        for widen in WIDENINGS:
            for place in widened:
                ranges[place] = widen(values[place])
            if self._is_narrow(Bucket(dict(zip(sizes.values, ranges, strict=True)))):
                return tuple(ranges)
        return exactly(sizes)

    def _rows(self, count: int, row_bytes: int) -> Interval:
        """Returns the range for a pool's rows. One plan serves a growing pool for as long as a kernel can bind it."""
        most = min(self._target.binding_bytes, self._target.allocation_bytes) // row_bytes
        return (1, most) if 0 < count <= most else (count, count)

    def _is_narrow(self, bucket: Bucket) -> bool:
        """Whether the arena grows by at most `MOST_GROWTH` across the bucket.

        Each tensor must also be empty in all of the bucket or in none of it, since an empty tensor's step is left out.
        """
        bounds = list(map(bucket.bounds, self._bytes))
        if any(low <= 0 < high for low, high in bounds):
            return False
        least, most = (peak_bytes(self._lifetimes, (self._target.room_for(x[end]) for x in bounds)) for end in (0, 1))
        return most <= MOST_GROWTH * least


def _part(value: int, parts: int) -> Interval:
    """Returns the range that holds a value, if its octave is cut into this many parts."""
    if value < 3:
        return value, value
    low = bottom = 1 << (value - 1).bit_length() - 1
    for part in range(1, parts + 1):
        if value <= (high := round(bottom * 2 ** (part / parts))):
            break
        low = high
    return low + 1, min(high, LARGEST_SIZE)


def _up_to(value: int, bound: int) -> Interval:
    return (1, bound) if 0 < value <= bound else _part(value, 1)


WIDENINGS = [
    *(partial(_up_to, bound=n) for n in (4096, 256)),
    *(partial(_part, parts=n) for n in (1, 2, 3, 4, 5, 6, 8, 12, 16)),
]
"""The ways to find a value's range, widest first."""
