"""Makes Python's cycle collector run seldom while a graph is read or compiled, or modules are imported.

Those make millions of objects that last, and hardly any cycles. The collector walks them all again and again, which
measured as half the time of compiling 10,000 layers. Whether the collector is on stays the application's choice, and so
does a threshold that the application sets meanwhile.
"""

import gc
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 1_000_003
"""How many new objects set off a collection. No application is likely to choose this very number."""

_phases = OrderedDict.fromkeys(["start", "stop"])
"""The collector's latest phase comes last. In a callback written in Python, a Ctrl-C could strike and be lost."""
gc.callbacks.append(_phases.move_to_end)  # type: ignore[arg-type]


def is_collecting() -> bool:
    """Whether the caller may be a finalizer that the collector has called, in the middle of any other code."""
    return list(_phases)[-1] == "start"


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Only the first of several threads raises the threshold, so overlapping work cannot keep it raised for good."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == THRESHOLD:
            gc.set_threshold(usual)


@contextmanager
def importing() -> Iterator[None]:
    """Spares the collector from walking new modules' objects twice on their way to its oldest generation.

    Freezing and unfreezing moves all objects there at once. It would also thaw any that the application has frozen, so
    it is not done then.
    """
    modules = len(sys.modules)
    with collecting_seldom():
        yield
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
