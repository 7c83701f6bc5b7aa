"""A state's slot in the engine: its contents, and the queue of operations on it.

A run *commits* as soon as it ends: its new contents replace the old. But its caller may be cancelled, or interrupted by
Ctrl-C, before it has the outputs. So the slot keeps the previous contents until the caller has acknowledged the run,
and goes back to them if the run is withdrawn.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import trio

from lahar.graphs.errors import DisposedError
from lahar.graphs.tracing.first_state import Pairs
from lahar.scheduler.state.contents import Contents

ACKNOWLEDGEMENT_TIMEOUT = 1.0
"""How many seconds to wait for a run to be acknowledged, if a later call may be blocking its caller's event loop."""


class Turn:
    """One operation's place in a slot's queue."""

    acknowledged = False
    """Whether the run's caller has its outputs. The caller sets this just before it returns, or withdraws the run.

    It is a plain assignment, because Python raises KeyboardInterrupt only around calls and in loops.
    """
    is_async = False
    """Whether the caller is an asyncio task, whose waiting blocks no other."""
    before: Contents | None = None
    """The contents that the run starts from, on which it has a hold of its own."""
    after: Contents | None = None
    """The contents that the run has made, until they are committed."""

    def __init__(self, slot: StateSlot) -> None:
        self.slot = slot


class StateSlot:
    """The engine's side of one `State`.

    1. Operations take turns, one at a time, in the order that they joined.
    2. No turn begins until the last run has been acknowledged or undone.
    3. The slot holds `contents` and, while the last run can be undone, `_previous`.
    """

    def __init__(self, pairs: Pairs, initial: Contents) -> None:
        self.pairs, self.initial, self.contents = pairs, initial, initial
        self._jobs, self._mailbox = initial.executable.jobs, initial.executable.tensors.mailbox
        self._last: Turn | None = None
        """The turn of the last run, for as long as the run can be undone."""
        self._previous: Contents | None = None
        """The contents before that run."""
        self._current: Turn | None = None
        self._waiting: OrderedDict[Turn, Callable[[], None]] = OrderedDict()
        self.closed = self._advancing = False
        self._awaited: Turn | None = None
        """The turn for which `_await_acknowledgement` has been started."""

    @property
    def is_idle(self) -> bool:
        """Whether a turn would begin at once."""
        return not (self._current or self._waiting) and (not self._last or self._last.acknowledged)

    @property
    def may_run_eagerly(self) -> bool:
        """Whether a run may begin eagerly. `repair` can mend the counts of rows, but not of unpooled tensors."""
        return self.is_idle and not self.contents.unpooled

    # The queue

    def join(self, turn: Turn, begin: Callable[[], None]) -> None:
        """Queues a turn, and calls `begin` when it comes. The turn then lasts until `leave`."""
        self._waiting[turn] = begin
        self.advance()

    def call_in_turn(self, change: Callable[[], object]) -> None:
        """Calls a function in a turn of its own, after the operations that are queued."""

        def begin() -> None:
            change()
            self.leave(turn)

        self.join(turn := Turn(self), begin)

    def leave(self, turn: Turn) -> None:
        """Ends a turn, or gives up waiting for it. Calling it twice is safe."""
        self._waiting.pop(turn, None)
        if self._current is turn:
            self._current = None
        self.advance()

    def advance(self) -> None:
        """Begins the turns that can begin. It loops and does not recurse, since many turns may end at once."""
        if self._advancing:
            return
        self._advancing = True
        try:
            while not self._current and self._is_acknowledged():
                self.forget_previous()
                if not self._waiting:
                    break
                self._current, begin = self._waiting.popitem(last=False)
                begin()
        finally:
            self._advancing = False

    # The contents

    def replace(self, contents: Contents) -> None:
        """Holds new contents and releases the old. This cannot be undone."""
        contents.hold()
        self.contents, old = contents, self.contents
        old.release()

    def commit(self, turn: Turn) -> None:
        """Takes the contents that a run has made, which are held already, and keeps the old ones for `undo`."""
        assert turn.after and not self._last
        self.contents, self._previous, self._last, turn.after = turn.after, self.contents, turn, None
        self._mailbox.delivery_hooks.add(self.advance)  # Acknowledging is no call, and so does not wake the engine.

    def undo(self, turn: Turn) -> None:
        """Goes back to the contents before this turn's run, if that run has committed and can still be undone."""
        if self._go_back(turn):
            self.forget_previous()

    def forget_previous(self) -> None:
        """Releases the contents before the last run, which can then no longer be undone."""
        if self._previous:
            self._previous.release()
            self._previous = self._last = self._awaited = None
        self._mailbox.delivery_hooks.discard(self.advance)

    def repair(self, turn: Turn) -> None:
        """Undoes an eager run that Ctrl-C has interrupted, perhaps in the middle of one of this class's methods."""
        self._go_back(turn)
        for stale in filter(None, (turn.after, self._previous)):
            stale.discard()
        turn.before = turn.after = self._previous = self._last = None

    def _go_back(self, turn: Turn) -> bool:
        """If this turn's commit was the last, swaps its contents for the previous ones."""
        if undoable := self._last is turn:
            assert self._previous
            self.contents, self._previous = self._previous, self.contents
        return undoable

    def _is_acknowledged(self) -> bool:
        """Whether the last run is final. If it is not and turns are waiting, a task starts to poll for that."""
        if not (last := self._last) or last.acknowledged:
            return True
        if self._waiting and self._awaited is not last:
            try:
                self._jobs.start(partial(self._await_acknowledgement, last))
            except DisposedError:
                return True
            self._awaited = last
        return False

    async def _await_acknowledgement(self, turn: Turn) -> None:
        """Polls until the turn is acknowledged or undone, since a caller's acknowledgement wakes nobody."""
        deadline = trio.current_time() + ACKNOWLEDGEMENT_TIMEOUT
        try:
            while self._last is turn and not turn.acknowledged:
                if trio.current_time() > deadline and not all(x.is_async for x in self._waiting):
                    break
                await trio.sleep(0.001)
        finally:
            turn.acknowledged = True
            self.advance()
