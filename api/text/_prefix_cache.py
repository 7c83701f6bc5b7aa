"""The states of recent prompts and replies, so that a prompt which shares a prefix with one computes only the rest.

Each entry is a fork, which copies no tensor. The engine may evict any of them to make room.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.ir.dtypes import Array
from lahar.scheduler.state.state import State, is_evicted, make_evictable

MOST_ENTRIES = 64
MOST_BYTES = 2 << 30
"""The newest entry stays, whatever its size."""


@dataclass(frozen=True, eq=False)
class _Entry:
    tokens: Array
    state: State
    nbytes: int

    def shared_with(self, tokens: Array) -> int:
        length = min(len(self.tokens), len(tokens))
        return int(np.append(self.tokens[:length] == tokens[:length], False).argmin())

    def fork(self, length: int) -> State | None:
        """Returns the state after so many of its tokens, or None if it has been evicted or cannot go back so far."""
        fork = self.state.fork()
        with suppress(InputError):
            # A window that has dropped tokens is shorter than they are, and so cannot be cut by their count.
            if (can_cut := fork.length == len(self.tokens)) and length < len(self.tokens):
                fork.truncate(length)
            if (can_cut or length == len(self.tokens)) and not is_evicted(self.state):
                return fork
        fork.close()
        return None


class PrefixCache:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        """The least recently added comes first."""
        self._lock = threading.RLock()

    def longest(self, prompt: Sequence[int]) -> tuple[State, int] | None:
        """Returns a new state that holds the longest prefix to be had, and its length."""
        tokens = np.array(prompt, np.int64)
        with self._lock:
            shared = {entry: entry.shared_with(tokens) for entry in self._entries}
            for entry in sorted(filter(shared.get, shared), key=shared.__getitem__, reverse=True):
                if state := entry.fork(shared[entry]):
                    return state, shared[entry]
        return None

    def add(self, tokens: Sequence[int], state: State) -> None:
        """Keeps a fork of the state that holds these tokens, in place of the entries that it could stand in for."""
        try:
            new = _Entry(np.array(tokens, np.int64), state.fork(), state.nbytes)
        except DisposedError:
            return  # The model has been closed under a reply.
        make_evictable(new.state)
        with self._lock:
            kept, nbytes = [new], new.nbytes
            for entry in reversed(entries := self._entries):
                has_room = len(kept) < MOST_ENTRIES and nbytes + entry.nbytes <= MOST_BYTES
                if has_room and not is_evicted(entry.state) and not _covers(new, entry):
                    kept.append(entry)
                    nbytes += entry.nbytes
            self._entries = kept[::-1]
        for entry in set(entries).difference(kept):
            entry.state.close()


def _covers(longer: _Entry, shorter: _Entry) -> bool:
    if longer.shared_with(shorter.tokens) < len(shorter.tokens) or not (fork := longer.fork(len(shorter.tokens))):
        return False
    fork.close()
    return True
