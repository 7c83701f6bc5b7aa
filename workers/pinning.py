"""Gives each of lavapipe's compute threads cores of its own.

Lavapipe wakes them all for every dispatch. Linux often wakes them on one core, and does not move any before a short
dispatch is over. A token, which is all short dispatches, then takes as long as it would with one thread.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TASKS, OWN_NAME = Path("/proc/self/task"), Path("/proc/thread-self/comm")

MARK = "lahar lavapipe"
"""A thread inherits its creator's name, so this tells the driver's threads from others that start meanwhile."""

NAMING_TIMEOUT = 0.25
"""The most seconds to wait for the driver's new threads to name themselves."""


@contextmanager
def pinning_new_compute_threads() -> Iterator[None]:
    """Wraps the creation of a lavapipe device. Where threads cannot be named or pinned, they stay as they are."""
    name = None
    with suppress(OSError):
        before, own = set(os.listdir(TASKS)), OWN_NAME.read_bytes()
        OWN_NAME.write_text(MARK)
        name = own.rstrip(b"\n")
    try:
        yield
    finally:
        if name is not None:
            OWN_NAME.write_bytes(name)
    if name is not None and sys.platform == "linux":
        with suppress(OSError):
            threads, cores = compute_threads(_names_of_threads(before)), sorted(os.sched_getaffinity(0))
            for number, thread in enumerate(threads if len(threads) <= len(cores) else ()):
                os.sched_setaffinity(thread, cores[number :: len(threads)])


def compute_threads(names: dict[int, str]) -> list[int]:
    """Picks lavapipe's compute threads from the names of the new threads, which are given oldest first.

    They have no names of their own. Lavapipe starts them right after its threads for drawing, and just as many.
    """
    drawing = [thread for thread, name in names.items() if re.fullmatch(r"llvmpipe-\d+", name)]
    later = list(names)[list(names).index(drawing[-1]) :] if drawing else []
    return [thread for thread in later if names[thread] == MARK][: len(drawing)]


def _names_of_threads(known: set[str]) -> dict[int, str]:
    """Returns the names of this process's threads that are not `known`, oldest first.

    A thread names itself when it first runs, which on a busy machine is some time after its creation. So this waits
    until each of the driver's threads has another name or has gone to sleep.
    """
    deadline = time.monotonic() + NAMING_TIMEOUT
    while True:
        names, are_final = {}, True
        for thread in os.listdir(TASKS):
            with suppress(OSError):  # It has ended.
                if thread not in known:
                    head, _, fields = (TASKS / thread / "stat").read_text(errors="replace").rpartition(") ")
                    names[int(thread)] = name = head.partition("(")[2]
                    are_final &= name != MARK or fields.startswith("S")
        if are_final or time.monotonic() > deadline:
            return names
        time.sleep(1e-4)
