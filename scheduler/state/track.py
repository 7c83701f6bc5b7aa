"""One state as the engine knows it, and the means by which a run that its caller never got is undone.

    Track     the state's contents, and the queue of what has been asked of it
    Turn      one operation's place in that queue
    Receipt   tells the engine whether a run's outputs have reached a caller in another thread

Ctrl-C, or the cancelling of an asyncio task, may strike after a run has ended and before its caller has the outputs. So
the track keeps its previous contents until the receipt is signed, and goes back to them if the run is withdrawn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import trio

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.tracing.first_state import Pairs
from lahar.scheduler.mailbox import Mailbox
from lahar.scheduler.state.contents import Contents
from lahar.scheduler.state.pooled import Rows

PATIENCE = 1.0
"""How many seconds a receipt is waited for, if a call that waits behind it may be blocking the caller's event loop."""


class Track:
    def __init__(self, pairs: Pairs, initial: Mapping[str, Array]) -> None:
        self.pairs, self.initial = pairs, initial
        self.contents: Contents | None = None
        """None before the first run."""
        self.receipt: Receipt | None = None
        """That of the last run, for as long as the run can be undone."""
        self.previous: Contents | None = None
        """The contents before that run."""
        self.turns: dict[Turn, None] = {}
        """The queue."""

    @property
    def awaits_receipt(self) -> bool:
        return self.receipt is not None and not self.receipt.signed

    @property
    def is_idle(self) -> bool:
        """Whether a run could begin at once."""
        return not (self.turns or self.awaits_receipt)

    def replace(self, contents: Contents | None, receipt: Receipt | None = None) -> None:
        self.forget_previous()
        self.contents, self.previous, self.receipt = contents, self.contents, receipt
        if receipt and not receipt.signed:
            receipt.watch()
        else:
            self.forget_previous()

    def forget_previous(self) -> None:
        receipt, previous, self.receipt, self.previous = self.receipt, self.previous, None, None
        if previous:
            previous.release()
        if receipt:
            receipt.unwatch()

    async def wait_for_receipt(self) -> None:
        """It polls, since a caller who has signed makes no further call with which to wake the engine."""
        deadline = trio.current_time() + PATIENCE
        while self.awaits_receipt:
            if trio.current_time() > deadline and not all(x.receipt and x.receipt.is_async for x in self.turns):
                self.forget_previous()
            await trio.sleep(0.001)


class Turn:
    """Making one takes the last place in the queue."""

    def __init__(self, track: Track, receipt: Receipt | None = None) -> None:
        self.track, self.receipt, self.over = track, receipt, trio.Event()
        self._before = next(reversed(track.turns), None)
        track.turns[self] = None

    @property
    def is_first(self) -> bool:
        return not self._before or self._before.over.is_set()

    async def wait(self) -> None:
        """Even a cancelled operation waits, since the one after it must not overtake the one before."""
        if self._before and not self.is_first:
            with trio.CancelScope(shield=True):
                await self._before.over.wait()

    def end(self) -> None:
        self._before = None
        self.track.turns.pop(self, None)
        self.over.set()


class Receipt:
    """The caller must either set `signed` as the last thing before it returns, or call `withdraw`.

    Signing is an assignment because Python raises KeyboardInterrupt only around calls and in loops.
    """

    def __init__(self, track: Track, mailbox: Mailbox) -> None:
        self._track, self._mailbox, self.signed = track, mailbox, False
        self.is_async = False
        """Whether the caller is an asyncio task, whose waiting blocks no other."""
        self.cancel: Callable[[], None] | None = None
        """Ends the run, while the engine has it in hand."""
        self.touched: tuple[Contents | None, ...] = ()
        """What a run on the warm path holds or releases in the caller's thread, where that may be left half done."""

    def withdraw(self) -> None:
        """Leaves the state as it was before the run, however far that has come. Any thread may call it."""
        self._mailbox.call(self._undo, now=True)

    def watch(self) -> None:
        """Has the track's previous contents freed once this is signed."""
        self._mailbox.chores.add(self._free_if_signed)

    def unwatch(self) -> None:
        self._mailbox.chores.discard(self._free_if_signed)

    def _free_if_signed(self) -> None:
        if self._track.receipt is not self:
            self.unwatch()
        elif self.signed:
            self._track.forget_previous()

    def _undo(self) -> None:
        track = self._track
        if self.cancel:
            self.cancel()
        for rows in self.touched:
            if isinstance(rows, Rows):
                rows.pools.recount(without=None if rows in (track.contents, track.previous) else rows)
        if track.receipt is self:
            track.contents, track.previous = track.previous, track.contents
            track.forget_previous()
