"""How the caches of programs, plans and recordings stay within their bounds."""

import random
from collections.abc import Collection
from typing import TypeVar

K = TypeVar("K")

PER_STAGE = 4
"""A run that takes many stages needs them all cached, so each bound grows by this much for every cut in it."""

_random = random.Random(0)


def victims(entries: Collection[K], bound: int) -> list[K]:
    """Returns the entries to evict, chosen at random among all but the last, which is the one in use.

    Evicting the least recently used has a cliff: work that cycles through one entry too many would never get a hit.
    """
    return _random.sample(list(entries)[:-1], len(entries) - bound) if len(entries) > bound else []
