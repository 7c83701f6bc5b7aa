"""Carries out what is asked of a model's states, each state's operations in the order that they were asked for.

A run computes new contents beside the old, which stay whole. It is *settled* by whoever hands its result to the caller,
at that very moment: the new contents then replace the old or, if the caller has cancelled, are dropped. So a caller who
sees a run fail or be cancelled knows that the state is as it was. A caller in another thread may be interrupted even
after that moment, so it also has a receipt (track.py).
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import trio

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError
from lahar.graphs.ir.constants import ASSUMPTION
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.tracing.carry import Carry, NotPooled
from lahar.graphs.tracing.first_state import FirstState, Pairs, first_state
from lahar.scheduler.memory.tensors import Tensor
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.jobs import Job
from lahar.scheduler.runtime.lone import LoneRun, submit_alone
from lahar.scheduler.runtime.request import Outputs, Request
from lahar.scheduler.state.contents import Contents, Outcome, Whole
from lahar.scheduler.state.gathering import Gatherer
from lahar.scheduler.state.pooled import AT_ONCE, Pools, Rows
from lahar.scheduler.state.track import Receipt, Track, Turn

T = TypeVar("T")

REMEMBERED = 16
"""How many kinds of first run, and how many pools with no state in them."""


class Unsettled(Job[Outputs]):
    """A run on a state. It has to be settled, whatever becomes of it."""

    def __init__(self, track: Track, receipt: Receipt | None) -> None:
        super().__init__()
        self.turn = Turn(track, receipt)
        if receipt:
            receipt.cancel = partial(self.settle, False)
        self._contents: Contents | None = None
        self._withdrawn = False

    async def compute(self, work: Callable[[], Awaitable[Outcome]]) -> None:
        async def outputs() -> Outputs:
            outputs, self._contents = await work()
            return outputs

        try:
            await self.perform(outputs)
        finally:
            if self._withdrawn:
                self.settle(False)

    def settle(self, taken: bool) -> None:
        """In the engine's thread. `taken` says whether the caller has got the outputs."""
        self._withdrawn |= not taken
        self.scope.cancel()
        if self.done.is_set() and not self.turn.over.is_set():
            contents, self._contents = self._contents, None
            if contents and not self._withdrawn:
                self.turn.track.replace(contents, self.turn.receipt)
            elif contents:
                contents.release()
            if self.turn.receipt:
                self.turn.receipt.cancel = None  # Or the track would keep the outputs alive.
            self.turn.end()

    async def wait(self) -> Outputs:
        taken = False
        try:
            outputs, taken = await super().wait(), True
            return outputs
        finally:
            self.settle(taken)


class LoneStateRun(NamedTuple):
    """A run on a state, on the warm path. Its fresh rows are held only once it has ended or is handed over."""

    run: LoneRun
    track: Track
    after: Rows
    sequencer: Sequencer
    receipt: Receipt | None

    @property
    def brief(self) -> bool:
        return self.run.brief

    def outputs(self, seconds: float) -> Outputs | None:
        if (outputs := self.run.outputs(seconds)) is None:
            return None
        self.track.replace(self.after.hold(), self.receipt)
        return self.after.pools.returned(outputs)

    def hand_over(self) -> Job[Outputs]:
        job, after, unsettled = self.run.hand_over(), self.after.shared(), Unsettled(self.track, self.receipt)
        after.pools.permits.acquire_nowait()

        async def finish() -> Outcome:
            with trio.CancelScope(shield=True):
                await job.done.wait()
            after.pools.permits.release()
            if job.error:
                after.release()
            return Outcome(after.pools.returned(job.result()), after)

        self.sequencer.executable.jobs.start(partial(unsettled.compute, finish))
        return unsettled


class Sequencer:
    def __init__(self, executable: Executable, max_batch: int, max_delay: float) -> None:
        self.executable, self._gatherer = executable, Gatherer(executable, max_batch, max_delay)
        self._firsts: list[tuple[Pairs, FirstState]] = []
        self._pools: dict[Carry, Pools] = {}
        self._probing = trio.Lock()
        self.handles: set[Track] = set()
        """Of the states that are open. Unlike the gatherer's count, it changes at once in any thread."""

    # These may be called in any thread.

    def open(self, track: Track, parent: Track | None) -> None:
        """Opens a new track, which starts with the contents that `parent` has when its turn comes."""
        self.handles.add(track)
        self.executable.tensors.mailbox.call(self._open, track, parent, now=True)

    def reset(self, track: Track) -> None:
        self.executable.tensors.mailbox.call(self._in_turn, track, partial(track.replace, None), now=True)

    # These are for the engine's thread, or for one that has borrowed the engine.

    def close(self, track: Track) -> None:
        def close() -> None:
            track.replace(None)
            self._gatherer.states.discard(track)
            for pools in self._pools.values():
                pools.tidy()

        self.handles.discard(track)
        self._in_turn(track, close)

    def run(self, track: Track, request: Request, receipt: Receipt | None) -> Unsettled:
        async def work() -> Outcome:
            try:
                await unsettled.turn.wait()
                await track.wait_for_receipt()
                await trio.lowlevel.checkpoint_if_cancelled()
                track.forget_previous()
                return await self._run(track, request)
            finally:
                self.executable.end(request.lease)

        unsettled = Unsettled(track, receipt)
        try:
            self.executable.jobs.start(partial(unsettled.compute, work))
            self.executable.begin(request.lease)
        except DisposedError as error:
            unsettled.fail(error)
        return unsettled

    def submit_alone(
        self, track: Track, given: Feeds, into: Mapping[str, Tensor], receipt: Receipt | None
    ) -> LoneStateRun | None:
        before, batching = track.contents, self._gatherer.max_batch > 1 and len(self._gatherer.states) > 1
        if not track.is_idle or batching or not isinstance(before, Rows) or before.pools.permits.value < AT_ONCE:
            return None
        if receipt:
            receipt.touched = (track.previous,)
        track.forget_previous()
        pools = before.pools
        stage, feeds = pools.stage(given, before), pools.feeds(given, list(map(len, before.lists)))
        if not (found := self.executable.executor.compiler.find_trace(stage, feeds)) or not (
            pooling := found[0].pooling
        ):
            return None
        if not (step := pools.step(pooling, before, pooling.of_run(found[1].values)[0])):
            return None
        if receipt:
            receipt.touched += (step[1],)
        feeds.arrays.update(step[0])
        run = submit_alone(self.executable, stage, feeds, into, pools.arrays)
        return LoneStateRun(run, track, step[1], self, receipt) if run else None

    async def arrays(self, track: Track) -> dict[str, Array]:
        turn = Turn(track)

        async def read() -> dict[str, Array]:
            try:
                await turn.wait()
                await track.wait_for_receipt()
                if not track.contents:
                    return {name: x.copy() for name, x in track.initial.items()}
                return await self._with_room(track.contents.arrays)
            finally:
                turn.end()

        return await self.executable.jobs.start(read).wait()

    def _open(self, track: Track, parent: Track | None) -> None:
        self._gatherer.states.add(track)
        if parent:
            birth = Turn(track)

            def share() -> None:
                track.contents = parent.contents and parent.contents.shared()
                birth.end()

            self._in_turn(parent, share)

    def _in_turn(self, track: Track, change: Callable[[], None]) -> None:
        turn = Turn(track)

        def apply() -> None:
            change()
            turn.end()

        async def later() -> None:
            await turn.wait()
            try:
                await track.wait_for_receipt()
            finally:  # Even as the engine closes, since the next turn waits for this one.
                apply()

        with suppress(DisposedError):
            apply() if turn.is_first and not track.awaits_receipt else self.executable.jobs.start(later)

    async def _run(self, track: Track, request: Request) -> Outcome:
        if not request.intact:
            raise DisposedError("a tensor was closed before the run that uses it had begun")
        first = partial(self._first, track, request.feeds)
        before = track.contents.shared() if track.contents else await self._with_room(first)
        try:
            if isinstance(before, Rows):
                if outcome := await self._run_pooled(before, request):
                    return outcome
                rows, before = before, Whole.of(self.executable, await before.arrays())
                rows.release()
            assert isinstance(before, Whole)
            return await before.run(request, track.pairs)
        finally:
            before.release()

    async def _run_pooled(self, before: Rows, request: Request) -> Outcome | None:
        """None if the state has to be kept whole from now on."""

        async def run() -> Outcome:
            return await self._gatherer.run(await before.pools.trace(request, before))

        try:
            return await self._with_room(run)
        except NotPooled:
            before.pools.refused = True
        except InputError as error:
            if not str(error).endswith(ASSUMPTION):
                raise
        return None

    async def _with_room(self, work: Callable[[], Awaitable[T]]) -> T:
        """The pools may grow into the room of weights that can be streamed."""
        weights = self.executable.weight_store
        while True:
            try:
                return await work()
            except OutOfMemoryError:
                if not await weights.stream_more():
                    weights.stream_less()
                    raise

    async def _first(self, track: Track, feeds: Feeds) -> Contents:
        """What a state starts as, for these feeds."""
        executable, given = self.executable, feeds.shapes | {name: x.shape for name, x in track.initial.items()}
        first, shapes = await self._probe(track.pairs, given, feeds.arrays | dict(track.initial))
        inputs = executable.stage.inputs
        arrays = {name: np.zeros(shapes[name], inputs[name].dtype) for _, name in track.pairs} | dict(track.initial)
        if not executable.backend.target.runs_kernels or not (carry := first.carry(shapes)):
            return Whole.of(executable, arrays)
        if carry not in self._pools:
            for idle in [key for key, pools in self._pools.items() if not pools.holders][:-REMEMBERED]:
                self._pools.pop(idle).tidy()
            self._pools[carry] = Pools(carry, executable)
        pools = self._pools[carry]
        return Whole.of(executable, arrays) if pools.refused else await pools.adopt(arrays)

    async def _probe(self, pairs: Pairs, given: Shapes, arrays: Mapping[str, Array]) -> tuple[FirstState, Shapes]:
        stage, executor = self.executable.stage, self.executable.executor
        async with self._probing:
            for known, first in self._firsts:
                if known == pairs and (shapes := first.shapes(stage, pairs, given, arrays)):
                    return first, shapes
            with executor.progress.during("compiling", "working out the state's shapes"):
                first = await trio.to_thread.run_sync(
                    first_state, stage, pairs, given, arrays, executor.compiler.target
                )
            self._firsts = [*self._firsts[-REMEMBERED:], (pairs, first)]
            shapes = first.shapes(stage, pairs, given, arrays)
            assert shapes, "it holds for the feeds that it was found with"
            return first, shapes
