"""A future that Ctrl-C in the waiting thread cannot leave locked, which would stop the engine's thread for good."""

import threading
from concurrent.futures import Future
from operator import attrgetter
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class _Condition(threading.Condition):
    """A condition whose `with` calls the lock directly. Ctrl-C could interrupt the usual methods with the lock held."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class InterruptibleFuture(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()

    def wait(self) -> None:
        """Blocks until the future is done. It waits on a queue, which unlike a condition takes a single C call."""
        done = SimpleQueue[object]()
        self.add_done_callback(done.put)
        done.get()
