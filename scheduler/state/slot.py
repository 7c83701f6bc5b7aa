"""One state as the engine knows it: its contents, and the queue of what has been asked of it.

A run *commits* as soon as it ends: its new contents replace the old. But its caller may be cancelled, or struck by
Ctrl-C, before it has the outputs. So the track keeps the previous contents until the caller has signed for the run's
turn, and goes back to them if the run is withdrawn. Nothing that is asked later begins before then.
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
"""How many seconds a signature is waited for, if a later call may be blocking the caller's event loop."""


class Turn:
    """One operation's place in a track's queue."""

    acknowledged = False
    """A run's caller must set this as the last thing before it returns, or else withdraw the run. It is a plain
    assignment because Python raises KeyboardInterrupt only around calls and in loops."""
    is_async = False
    """Whether the caller is an asyncio task, whose waiting blocks no other."""
    before: Contents | None = None
    """A run's own hold on the contents that it starts from."""
    after: Contents | None = None

    def __init__(self, slot: StateSlot) -> None:
        self.slot = slot


class StateSlot:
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

    @property
    def is_idle(self) -> bool:
        """Whether a turn would begin at once."""
        return not (self._current or self._waiting) and (not self._last or self._last.acknowledged)

    @property
    def may_run_eagerly(self) -> bool:
        """Whether a run may begin eagerly. `repair` can mend the counts of rows, but not of whole tensors."""
        return self.is_idle and not self.contents.unpooled

    # The queue

    def join(self, turn: Turn, begin: Callable[[], None]) -> None:
        """Calls `begin` when the turn comes, which then lasts until `leave`."""
        self._waiting[turn] = begin
        self.advance()

    def call_in_turn(self, change: Callable[[], object]) -> None:
        """Calls a function in a turn of its own."""

        def begin() -> None:
            change()
            self.leave(turn)

        self.join(turn := Turn(self), begin)

    def leave(self, turn: Turn) -> None:
        """Ends a turn, or gives up waiting for it. Harmless twice."""
        self._waiting.pop(turn, None)
        if self._current is turn:
            self._current = None
        self.advance()

    def advance(self) -> None:
        """Begins the turns that can begin. It is a loop and no recursion, since many may end at once."""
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
        """Takes new contents for good, and holds them."""
        contents.hold()
        self.contents, old = contents, self.contents
        old.release()

    def commit(self, turn: Turn) -> None:
        """Takes the contents that a run has made, which are held already."""
        assert turn.after and not self._last
        self.contents, self._previous, self._last, turn.after = turn.after, self.contents, turn, None
        self._mailbox.delivery_hooks.add(
            self.advance
        )  # A caller who has signed makes no call with which to wake the engine.

    def undo(self, turn: Turn) -> None:
        if self._go_back(turn):
            self.forget_previous()

    def forget_previous(self) -> None:
        if self._previous:
            self._previous.release()
            self._previous = self._last = self._awaited = None
        self._mailbox.delivery_hooks.discard(self.advance)

    def repair(self, turn: Turn) -> None:
        """Undoes a run that Ctrl-C has broken off in its caller's thread, perhaps in the middle of any of the above."""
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
        """Whether the last run stands. If not, a task watches for that on behalf of the turns that wait."""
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
        deadline = trio.current_time() + ACKNOWLEDGEMENT_TIMEOUT
        try:
            while self._last is turn and not turn.acknowledged:
                if trio.current_time() > deadline and not all(x.is_async for x in self._waiting):
                    break
                await trio.sleep(0.001)
        finally:
            turn.acknowledged = True
            self.advance()
