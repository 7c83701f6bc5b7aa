"""The mailbox, through which other threads ask the engine's thread to change something.

Python may raise KeyboardInterrupt between any two calls of the main thread. So a caller's thread never changes the
engine's data step by step. It posts the whole change as one call, which is either in the mailbox or not. The one
exception is the commit of a run that the caller's thread drives itself (workers/eager.py).
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import trio

from lahar.graphs.collector import is_collecting


class Mailbox:
    """A queue of calls for the engine's thread, in which it must be created."""

    def __init__(self) -> None:
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.get_ident()
        self._process = os.getpid()
        self.waiting: deque[Callable[[], object]] = deque()
        self.delivery_hooks: set[Callable[[], None]] = set()
        """Cleanup that is not worth waking the engine for. Each is called before every delivery, until removed."""
        self.finalizers: set[Finalizer] = set()

    @trio.lowlevel.enable_ki_protection
    def call(self, function: Callable[..., object], *arguments: object, now: bool = False) -> bool:
        """Has the engine's thread call a function, in the order of posting. With `now`, that thread calls it at once.

        Returns False if the thread has ended, or was lost in a fork.
        """
        if now and threading.get_ident() == self._thread:
            function(*arguments)
            return True
        self.waiting.append(partial(function, *arguments))
        return self.wake()

    def wake(self) -> bool:
        """Has the engine's thread make the calls that wait. Returns False if there is no such thread any more."""
        if os.getpid() != self._process:  # A forked child has no engine, and trio's lock may have been copied locked.
            return False
        try:
            self._token.run_sync_soon(self._deliver)
        except trio.RunFinishedError:
            return False
        return True

    def _deliver(self) -> None:
        """Makes all the calls that wait, since an interrupted thread may have posted one without waking the engine."""
        for hook in list(self.delivery_hooks):
            hook()
        for _ in range(len(self.waiting)):
            self.waiting.popleft()()


class _PostedRef(weakref.ref[object]):
    """A weak reference that serves as a call in the mailbox, so that `deque.append` can be its callback."""

    function: Callable[[], None]

    def __call__(self) -> None:
        self.function()


class Finalizer:
    """Calls a function in the engine's thread, when its owner is closed or else collected.

    Ctrl-C cannot lose the call, as it can with `weakref.finalize`: posting it on collection runs no Python code, and a
    `close` that was interrupted can be repeated.
    """

    def __init__(self, mailbox: Mailbox, owner: object, function: Callable[[], None]) -> None:
        self._mailbox, self._function, self.closed = mailbox, function, False
        wake = weakref.ref(owner, lambda _: mailbox.wake())  # The oldest reference's callback comes last.
        post = _PostedRef(owner, mailbox.waiting.append)
        post.function = self._finalize
        self._references = [wake, post]
        mailbox.finalizers.add(self)

    def close(self) -> None:
        """The cycle collector may call it while the engine is halfway through a change, so that call is posted."""
        self.closed = True
        if self._references:
            self._mailbox.call(self._finalize, now=not is_collecting())
            self._references = []

    def _finalize(self) -> None:
        self._references = []
        if self in self._mailbox.finalizers:
            self._mailbox.finalizers.remove(self)
            self._function()
