"""How the caches of programs, plans and recordings stay within their bounds."""

import ctypes
import random
import sys
from collections.abc import Collection
from itertools import cycle
from typing import TypeVar

K = TypeVar("K")

PER_STAGE = 4
"""A run that takes many stages needs them all cached, so each bound grows by this much for every cut in it."""

EVICTIONS_PER_TRIM = 256
"""A trim takes a few milliseconds, which is about as long as making one or two entries."""

_random = random.Random(0)
_evictions_since_a_trim = cycle(range(1, EVICTIONS_PER_TRIM + 1))


def victims(entries: Collection[K], bound: int) -> list[K]:
    """Returns the entries to evict, chosen at random among all but the last, which is the one in use.

    Evicting the least recently used has a cliff: work that cycles through one entry too many would never get a hit.
    """
    if len(entries) <= bound:
        return []
    if next(_evictions_since_a_trim) == EVICTIONS_PER_TRIM:
        _trim_heaps()
    return _random.sample(list(entries)[:-1], len(entries) - bound)


def _trim_heaps() -> None:
    """Has glibc return to the system the pages that earlier victims have left empty.

    Entries are made on whichever thread is idle, and glibc keeps a heap for each thread. Left alone, each heap grows to
    the most that it ever held, so the process would come to take a cache's memory many times over.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
