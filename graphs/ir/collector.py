"""Pauses Python's cycle collector while a graph is read or compiled.

Those make millions of objects that last, and hardly any cycles. The collector walks them all again and again, which
measured as half the time of compiling 10,000 layers.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MANY = 100_000

_pausing = threading.Lock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only the first of several threads pauses it, so work that keeps overlapping cannot keep it off for good."""
    if not (gc.isenabled() and _pausing.acquire(blocking=False)):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        if gc.get_count()[0] > MANY and not gc.get_freeze_count():
            gc.freeze()  # Together these make all objects old, which they would become anyway after two more walks.
            gc.unfreeze()
        gc.enable()
        _pausing.release()
