"""Eager coroutines: each starts in its caller's own thread, and gets a trio task only if it has to wait.

A run takes the same steps either way. Two things let it begin outside a task:

    await ensure_task()         comes before every wait. An eager coroutine stops there, and a task continues it.
    apply_or_journal(change)    makes a change in the engine's bookkeeping, such as holding or releasing memory.

That bookkeeping only tells other runs what this one is using. Nothing else happens in the engine while a coroutine is
eager, so its changes wait in a journal, and `take_over` applies them in order. If a run ends without having waited, its
changes would have cancelled out, and its caller just drops them. So a warm run pays for neither a task nor a lease, and
Ctrl-C cannot leave the bookkeeping half written.

Only what outlasts an eager run is changed directly: its state's commit, and the counts of that state's rows. If Ctrl-C
strikes among those changes, `StateSlot.repair` mends them.
"""

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_running: ContextVar["Eager[Any] | None"] = ContextVar("eager", default=None)

current = _running.get
"""Returns the coroutine that is running eagerly here, if any."""


class Eager(Generic[T]):
    """A coroutine that starts outside any task. While `may_block()` is true, it may block its thread on the device."""

    result: T
    _coroutine: Any = None

    def __init__(
        self, steps: Callable[[], Coroutine[Any, Any, T]], may_block: Callable[[], bool] = lambda: False
    ) -> None:
        self._steps, self.may_block = steps, may_block
        self.journal: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def start(self) -> bool:
        """Runs the coroutine until it must wait. Returns whether it has ended, in which case `result` is set."""
        context = copy_context()
        context.run(_running.set, self)
        self._coroutine = self._steps()
        try:
            context.run(self._coroutine.send, None)
        except StopIteration as end:
            self.result = end.value
            return True
        return False

    @property
    def is_waiting(self) -> bool:
        return bool(self._coroutine and self._coroutine.cr_suspended)

    def take_over(self) -> Callable[[], Awaitable[T]]:
        """Applies the journal, and returns the rest of the coroutine for a task to await.

        Nothing else may have happened in the engine since `start`.
        """
        for change, arguments in self.journal:
            change(*arguments)
        return self._resume

    def close(self) -> None:
        if self._coroutine:
            self._coroutine.close()

    @types.coroutine
    def _resume(self) -> Generator[Any, Any, T]:
        result: T = yield from self._coroutine
        return result


@types.coroutine
def ensure_task() -> Generator[None, None, None]:
    """Suspends an eager coroutine until a trio task takes it over. In a task it does nothing, and is no checkpoint.

    Other tasks may have run before it returns, so check again whatever was to be waited for.
    """
    if current():
        yield


def apply_or_journal(change: Callable[[*Ts], object], *arguments: *Ts) -> None:
    """Calls `change(*arguments)` now or, in an eager coroutine, only if and when a task takes that over."""
    if eager := current():
        eager.journal.append((change, arguments))
    else:
        change(*arguments)
