"""A model's states on one device: their first contents, and how a run takes each from its contents to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import trio

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.tracing.carry import Carry, NotAppended, NotPooled, may_be_omitted
from lahar.graphs.tracing.first_state import FirstState, Pairs, growing_axes
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Data, Feeds, Outputs
from lahar.scheduler.runtime.run import Run
from lahar.scheduler.state.contents import Contents
from lahar.scheduler.state.pools import PoolFull, Pools, RowWriter
from lahar.scheduler.state.slot import StateSlot, Turn
from lahar.workers.eager import apply_or_journal, ensure_task

MOST_CACHED = 16
"""How many layouts of a first run are kept, and how many sets of pools with no state in them."""


class States:
    """Runs one model's states on one device, and keeps the pools that they share."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.open_slots: set[StateSlot] = set()
        """The states that are open and not evictable, for which a batch may wait. Any thread may change the set."""
        self.on_close: Callable[[], None] | None = None
        """Tells the queue that a waiting batch has one state fewer to wait for."""
        self._first_states: list[tuple[Pairs, FirstState]] = []
        self._pools: dict[Carry, Pools] = {}
        self._no_pools = Pools((), executable)
        """Stands in for the pools of contents that have only unpooled tensors."""
        self._probing = trio.Lock()

    def initial(self, pairs: Pairs, arrays: Mapping[str, Array]) -> Contents:
        """Returns the contents of a state that has not run. Any thread may call it."""
        found = growing_axes(self.executable.graph, pairs, {name: x.shape for name, x in arrays.items()})
        axes = {name: own[0] for name, own in found.items() if len(own) == 1}
        contents = Contents(self.executable, self._no_pools, (), arrays, axes, has_run=False)
        contents.knows_axes = all(len(own) < 2 for own in found.values())
        if len(axes) < len(arrays):  # Only a run can show whether the others would stay as they are.
            contents.min_length = contents.length
        return contents

    def close(self, slot: StateSlot) -> None:
        """Frees a state's contents, after the operations that are queued on it."""

        def close() -> None:
            freed = slot.contents.nbytes
            slot.replace(slot.initial)
            slot.closed = True
            self.release_unused()
            self.executable.device.reclaimer.note_freed(freed)

        self.executable.device.reclaimer.evictable.pop(slot, None)
        slot.call_in_turn(close)
        self._stop_waiting_for(slot)

    def make_evictable(self, slot: StateSlot) -> None:
        """Keeps a state only as a cache: no batch waits for it, and the device may close it to make room."""

        def evict() -> None:
            slot.closed = True
            slot.call_in_turn(partial(slot.replace, slot.initial))

        self.executable.device.reclaimer.evictable[slot] = evict
        self._stop_waiting_for(slot)

    def _stop_waiting_for(self, slot: StateSlot) -> None:
        self.open_slots.discard(slot)
        if on_close := self.on_close:
            on_close()

    def release_unused(self) -> None:
        for pools in self._pools.values():
            pools.release_unused()

    async def hold_contents(self, turn: Turn, given: Feeds) -> Contents:
        """Returns the contents that a run starts from, and has its turn hold them if it does not yet."""
        if turn.slot.closed:  # Another thread has closed it since the request was checked.
            raise DisposedError("the state has been closed")
        if not turn.before:
            if (contents := turn.slot.contents).has_run:
                turn.before = contents.copy()
                apply_or_journal(turn.before.hold)
            else:
                await ensure_task()
                turn.before = await self.executable.device.reclaimer.fit(
                    partial(self._first_contents, turn.slot, contents, given)
                )
        return turn.before

    async def run(
        self,
        run: Run,
        turns: Sequence[Turn],
        given: Sequence[Feeds],
        keep: tuple[str, ...],
        into: Mapping[str, DeviceArray],
    ) -> list[Outputs]:
        """Returns each member's outputs, except for the carried ones, and leaves its turn holding the new contents.

        A state that turns out not to be only appended to is taken out of the pools, and its run is tried again.
        """
        for turn, feeds in zip(turns, given, strict=True):
            await self.hold_contents(turn, feeds)
        attempt = partial(self._attempt, run, turns, given, keep, into)
        try:
            return await self.executable.device.reclaimer.fit(attempt, run)
        except NotPooled as error:
            if len(turns) > 1:
                raise
            await self._leave_pools(turns[0], for_good=not isinstance(error, NotAppended))
        return await self.executable.device.reclaimer.fit(attempt, run)

    async def _attempt(
        self,
        run: Run,
        turns: Sequence[Turn],
        given: Sequence[Feeds],
        keep: tuple[str, ...],
        into: Mapping[str, DeviceArray],
    ) -> list[Outputs]:
        """Runs the batch once. If a pool is full it grows, and the run starts again, having written only fresh rows."""
        befores = [turn.before for turn in turns if turn.before]
        pools = befores[0].pools
        headroom = len(self.open_slots) > len(turns) and not run.exact  # Other states may want rows meanwhile.
        unpooled = {y: x for y, x in turns[0].slot.pairs if x in befores[0].unpooled} if befores[0].unpooled else {}
        while True:
            rows = RowWriter(pools, [x.lists for x in befores], headroom)
            await pools.enter(rows)
            try:
                stages, members = zip(*map(Contents.with_feeds, befores, given), strict=True)
                results = await run.attempt(stages[0], members, (*keep, *unpooled), into, rows)
                for member, (turn, before, outputs) in enumerate(zip(turns, befores, results, strict=True)):
                    tensors = {x: self._carried(y, outputs.pop(y), x, before) for y, x in unpooled.items()}
                    turn.after = before.after_run(tensors, rows.after.get(member, ()), rows.appended.get(member, ()))
                    turn.after.hold()
                return results
            except PoolFull as full:
                pool, free_rows = full.pool, full.rows
            finally:
                rows.release()
                pools.leave(rows)
            run.has_memory_to_give_up |= not run.exact
            await pools.grow(pool, free_rows, with_headroom=not run.exact)
            headroom = False

    def _carried(self, output: str, made: Data, name: str, before: Contents) -> Data:
        """Checks an unpooled output against the input that it becomes, and returns that input's next value."""
        if 0 in made.shape and may_be_omitted(output, self.executable.stage.inputs):
            return before.unpooled[name]
        dtype, shape = self.executable.stage.inputs[name]
        if made.dtype != dtype:
            raise InputError(f"input {name!r} must be {dtype}, but is carried from {made.dtype}")
        if shape is not None and len(shape) != len(made.shape):
            raise InputError(f"input {name!r} must have {len(shape)} axes, but is carried from a shape of {made.shape}")
        for axis, (wanted, size) in enumerate(zip(shape or (), made.shape, strict=False)):
            if isinstance(wanted, int) and wanted != size:
                raise InputError(
                    f"input {name!r} must have a size of {wanted} on axis {axis}, "
                    f"but is carried from output {output!r}, of shape {made.shape}"
                )
        return made

    async def _leave_pools(self, turn: Turn, *, for_good: bool) -> None:
        """Makes a run start from unpooled copies of its state's tensors. If it succeeds, the state stays unpooled."""
        await ensure_task()
        assert turn.before
        pooled = turn.before
        pooled.pools.cannot_pool |= for_good
        axes = {x.input: x.axis for group in pooled.pools.carry for x in group if x.axis is not None}
        arrays = await self.executable.device.reclaimer.fit(pooled.arrays)
        turn.before = Contents(self.executable, self._no_pools, (), arrays, {**pooled.axes, **axes})
        pooled.release()

    async def _first_contents(self, slot: StateSlot, initial: Contents, feeds: Feeds) -> Contents:
        """Returns held contents for a state's first run, whose feeds settle the shapes that `initial` leaves open."""
        executable, given = self.executable, {name: np.asarray(x) for name, x in initial.unpooled.items()}
        shapes = feeds.shapes | {name: x.shape for name, x in given.items()}
        first, all_shapes = await self._probe(slot.pairs, shapes, feeds.arrays | given)
        arrays = {x: np.zeros(all_shapes[x], executable.stage.inputs[x].dtype) for _, x in slot.pairs} | given
        pools = self._pools_for(first.carry(all_shapes))
        lists, pooled = await pools.adopt(arrays), {x.input for group in pools.carry for x in group}
        unpooled = {name: x for name, x in arrays.items() if name not in pooled}
        axes = {
            name: axis for group in first.groups for _, name, axis in group if name in unpooled and axis is not None
        }
        return Contents(executable, pools, lists, unpooled, axes)

    def _pools_for(self, carry: Carry) -> Pools:
        if not (carry and self.executable.backend.target.runs_kernels):
            return self._no_pools
        if carry not in self._pools:
            for idle in [key for key, pools in self._pools.items() if not pools.is_held][:-MOST_CACHED]:
                self._pools.pop(idle).release_unused()
            self._pools[carry] = Pools(carry, self.executable)
        return self._no_pools if self._pools[carry].cannot_pool else self._pools[carry]

    async def _probe(self, pairs: Pairs, given: Shapes, arrays: Mapping[str, Array]) -> tuple[FirstState, Shapes]:
        """Returns the layout of a state for these first feeds, and the shapes of all the inputs."""
        stage = self.executable.stage
        async with self._probing:
            for known, first in self._first_states:
                if known == pairs and (shapes := first.shapes(stage, pairs, given, arrays)):
                    return first, shapes
            with self.executable.executor.progress.during("compiling", "working out the state's shapes"):
                first = await trio.to_thread.run_sync(self._read_or_trace, pairs, given, arrays)
            self._first_states = [*self._first_states[-MOST_CACHED:], (pairs, first)]
            shapes = first.shapes(stage, pairs, given, arrays)
            assert shapes, "it holds for the feeds that it was found with"
            return first, shapes

    def _read_or_trace(self, pairs: Pairs, given: Shapes, arrays: Mapping[str, Array]) -> FirstState:
        compiler = self.executable.executor.compiler
        key = compiler.on_disk.key("first state", compiler.target, pairs, sorted(given), sorted(arrays))
        for first in compiler.on_disk.first_states(key) if key else ():
            if first.shapes(self.executable.stage, pairs, given, arrays):
                return first
        from lahar.graphs.tracing.state_probe import first_state

        first = first_state(self.executable.graph, pairs, given, arrays, compiler.target)
        if key:
            compiler.on_disk.keep_first_state(key, first)
        return first
