"""The pools of all those states of a model whose tensors differ only in length.

Any number of runs may use the pools at once, since each writes only fresh rows. Whatever resizes the pools, or copies
rows to or from the host, waits for exclusive access.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import numpy as np
import trio

from lahar.graphs.errors import DisposedError, OutOfMemoryError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.sizes import Size, Sizes
from lahar.graphs.tracing.carry import Carry, GroupInputs
from lahar.graphs.tracing.stages import Stage, pooled_stage
from lahar.graphs.tracing.traces import Pooling
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.state.pool import FIRST_ROWS, NO_ROWS, Pool, Rows
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName
from lahar.workers.eager import apply_or_journal, ensure_task


class PoolFull(Exception):
    """A run cannot go on until `pool` has this many free rows."""

    def __init__(self, pool: Pool, rows: int) -> None:
        self.pool, self.rows = pool, rows


class Pools:
    """One pool for each group of carried tensors, and the lock between their runs and their resizing.

    1. A run is a user from `enter` to `leave`. While there is any user, no pool moves and no list is renumbered.
    2. `_exclusive` waits for the users to leave. It keeps new users out only once those that it found have all left.
    3. `blocks` is brought up to date whenever exclusive access ends.
    """

    def __init__(self, carry: Carry, executable: Executable) -> None:
        self.carry, self._executable = carry, executable
        self.groups = [Pool(group, executable) for group in carry]
        self.names = [GroupInputs.of(number) for number in range(len(carry))]
        self.blocks: dict[BlockName, Block] = {}
        self.cannot_pool = False
        """Set once a trace could not be pooled, so that later states do not try again."""
        self._users: set[RowWriter] = set()
        self._is_exclusive = self._is_shrinking = False
        self._exclusive_lock, self._changed = trio.Lock(), trio.lowlevel.ParkingLot()
        self._stages: dict[Hashable, Stage] = {}
        self._named_sizes: dict[object, Size] = {
            label: size
            for group in carry
            for x in group
            for axis, (label, size) in enumerate(
                zip(executable.stage.inputs[x.input].shape or (), x.shape(0), strict=False)
            )
            if isinstance(label, str) and axis != x.axis
        }
        """The sizes that the carried tensors give to named axes, such as the batch's."""
        executable.device.reclaimer.pools.add(self)

    @property
    def is_held(self) -> bool:
        return any(pool.lists for pool in self.groups)

    # One run

    def stage(self, feeds: Feeds) -> Stage:
        """Returns the model's first stage, rewritten to use the pools, with some of the feeds' axes fixed.

        An axis is fixed if the state has settled its size. So is an axis of 1, which gives decoding its own kernels.
        """
        if not self.carry:
            return self._executable.stage
        inputs = self._executable.stage.inputs
        fixed = tuple(
            [
                (name, axis, size)
                for name, shape in feeds.shapes.items()
                for axis, (label, size) in enumerate(zip(inputs[name].shape or (), shape, strict=False))
                if size == 1 or self._named_sizes.get(label) == size
            ]
        )
        if fixed not in self._stages:
            self._stages[fixed] = pooled_stage(self._executable.stage, self.carry, fixed)
        return self._stages[fixed]

    def feeds(self, given: Feeds, lists: Sequence[Rows]) -> Feeds:
        """Returns the given feeds with the sizes of the pools, and of one state's lists, added to their shapes."""
        shapes = dict(given.shapes)
        for names, rows in zip(self.names, lists, strict=True):
            shapes[names.capacity], shapes[names.length] = (rows.pool.size,), rows.numbers.shape
        return Feeds(shapes, dict(given.arrays), dict(given.tensors))

    async def enter(self, user: RowWriter) -> None:
        """Waits until the pools may be used. Until `leave`, they stay where they are, and no list is renumbered."""
        if self._is_exclusive:
            await ensure_task()
        while self._is_exclusive:
            await self._changed.park()
        apply_or_journal(self._users.add, user)
        user.blocks = self.blocks

    def leave(self, user: RowWriter) -> None:
        apply_or_journal(self._users.remove, user)
        apply_or_journal(self._changed.unpark_all)

    # The pools as a whole

    async def grow(self, pool: Pool, free_rows: int, *, with_headroom: bool) -> None:
        """Resizes a pool, if need be, so that it has at least this many free rows."""
        async with self._exclusive():
            await self._ensure_free_rows(pool, free_rows, with_headroom=with_headroom)

    async def adopt(self, arrays: Mapping[str, Array]) -> list[Rows]:
        """Writes these arrays to new rows, and returns a held list of rows for each pool."""
        stacks = {
            x: arrays[x.input][None] if x.axis is None else np.moveaxis(arrays[x.input], x.axis, 0)
            for group in self.carry
            for x in group
        }
        counts = [len(stacks[pool.tensors[0]]) for pool in self.groups]
        if not (self._is_exclusive or any(counts)) and all(pool.size for pool in self.groups):
            return _held([Rows(pool, NO_ROWS) for pool in self.groups])
        async with self._exclusive():
            for pool, count in zip(self.groups, counts, strict=True):
                await self._ensure_free_rows(pool, count, with_headroom=True)
            lists = _held([pool.next_free(count) for pool, count in zip(self.groups, counts, strict=True)])
            try:
                for rows in lists:
                    for x in rows.pool.tensors:
                        await rows.pool.write(x, rows.numbers, stacks[x])
            except BaseException:
                for rows in lists:
                    rows.pool.release(rows)
                raise
            return lists

    async def read(self, lists: Sequence[Rows]) -> dict[str, Array]:
        """Downloads the tensors that these lists make up, by input name."""
        async with self._exclusive():
            stacks = {x: await rows.pool.read(x, rows.numbers) for rows in lists for x in rows.pool.tensors}
        return {
            x.input: np.array(stack[0] if x.axis is None else np.moveaxis(stack, 0, x.axis), order="C")
            for x, stack in stacks.items()
        }

    def release_unused(self) -> None:
        """Frees the pools if no state is left, and otherwise starts to shrink those that are mostly empty."""
        if not (self.is_held or self._exclusive_lock.locked()):
            for pool in self.groups:
                pool.clear()
            self._note_blocks()
        elif not self._is_shrinking and (not self.is_held or any(map(_is_mostly_empty, self.groups))):
            with suppress(DisposedError):
                self._executable.jobs.start(self._shrink_in_background)
                self._is_shrinking = True

    async def shrink(self, *, with_headroom: bool = False) -> bool:
        """Cuts each pool down to the rows in use or, with headroom, to some more. Returns whether any has shrunk."""
        before = sum(pool.size for pool in self.groups)
        async with self._exclusive():
            for pool in self.groups:
                least = max(pool.used, 1)
                if not self.is_held:
                    pool.clear()
                elif (size := pool.size_with_headroom(least + least // 2) if with_headroom else least) < pool.size:
                    with suppress(OutOfMemoryError):
                        await pool.resize(size)
        return sum(pool.size for pool in self.groups) < before

    async def _shrink_in_background(self) -> None:
        try:
            await self.shrink(with_headroom=True)
        finally:
            self._is_shrinking = False
        if not self.is_held:
            self.release_unused()

    async def _ensure_free_rows(self, pool: Pool, free_rows: int, *, with_headroom: bool) -> None:
        if not pool.size or pool.free_rows < free_rows:
            least = max(pool.used + free_rows, 1)
            await pool.resize(pool.size_with_headroom(least) if with_headroom else least)

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Waits until no run uses the pools, and keeps runs out of them inside the block.

        The runs that are under way may be long, so others may still begin until those have ended.
        """
        await ensure_task()
        async with self._exclusive_lock:
            present = set(self._users)
            try:
                while self._users:
                    self._is_exclusive = present.isdisjoint(self._users)
                    await self._changed.park()
                self._is_exclusive = True
                yield
            finally:
                self._is_exclusive = False
                self._note_blocks()
                self._changed.unpark_all()

    def _note_blocks(self) -> None:
        arrays = (x for pool in self.groups for x in pool.arrays.values())
        self.blocks = {("tensor", number): x.block for number, x in enumerate(arrays)}


class RowWriter:
    """One attempt's fresh rows, and the lists that its members' states will have if it succeeds.

    With `headroom`, it asks for as many rows again as a prompt writes. Tokens that come while the prompt runs then need
    not wait for it to end, as they would if the pool had to grow.
    """

    def __init__(self, pools: Pools, before: Sequence[Sequence[Rows]], headroom: bool) -> None:
        self._pools, self._before, self._headroom = pools, before, headroom
        self.blocks: Mapping[BlockName, Block] = {}
        self._fresh: dict[tuple[int, Pool], Rows] = {}
        self.after: dict[int, list[Rows]] = {}
        """For each member, the lists that its state will have."""
        self.appended: dict[int, list[bool]] = {}
        """For each member and group, whether all its old rows are kept."""

    def supply(self, pooling: Pooling, sizes: Mapping[int, Sizes]) -> dict[int, dict[str, Array]]:
        """Takes the fresh rows that a stage will write, and returns each member's inputs of row numbers."""
        counts = {member: pooling.counts(own.values) for member, own in sizes.items()}
        for group, pool in enumerate(self._pools.groups):
            wanted = {x: fresh[group] for x, (fresh, _) in counts.items() if (x, pool) not in self._fresh}
            self._take(pool, {x: count for x, count in wanted.items() if count})
        return {member: self._supply(member, pooling.appends, dropped) for member, (_, dropped) in counts.items()}

    def release(self) -> None:
        """Lets go of the fresh rows. Those that a state has taken by now stay held by that state."""
        for rows in self._fresh.values():
            apply_or_journal(rows.pool.release, rows)

    def _take(self, pool: Pool, counts: Mapping[int, int]) -> None:
        """Holds `counts` fresh rows for each member, or raises PoolFull."""
        wanted = sum(counts.values())
        if self._headroom and wanted > len(counts):  # More than one row for each member makes it a prompt.
            wanted *= 2
        if pool.free_rows < wanted:
            raise PoolFull(pool, wanted + sum(len(x.numbers) for x in self._fresh.values() if x.pool is pool))
        for member, count in counts.items():
            rows = self._fresh[member, pool] = pool.next_free(count)
            apply_or_journal(pool.hold, rows)

    def _supply(self, member: int, appending: Sequence[bool], dropping: Sequence[int]) -> dict[str, Array]:
        supplied, after, kept = {}, [], []
        groups = zip(self._pools.names, self._before[member], appending, dropping, strict=True)
        for names, old, appends, dropped in groups:
            fresh = taken.numbers if (taken := self._fresh.get((member, old.pool))) else NO_ROWS
            read = np.concatenate([old.numbers, fresh]) if appends else old.numbers
            supplied[names.rows], supplied[names.fresh] = read, fresh
            after.append(Rows(old.pool, read[dropped:] if appends else fresh))
            kept.append(appends and not dropped)
        self.after[member], self.appended[member] = after, kept
        return supplied


def _held(lists: list[Rows]) -> list[Rows]:
    for rows in lists:
        rows.pool.hold(rows)
    return lists


def _is_mostly_empty(pool: Pool) -> bool:
    return pool.size > max(4 * pool.used, 2 if pool.axis is None else FIRST_ROWS)
