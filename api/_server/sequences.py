"""Triton's sequence extension: the requests that share a `sequence_id` run on one state."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import trio
from starlette.exceptions import HTTPException

from lahar._server.protocol import SequenceStep, shown
from lahar.graphs.errors import InputError
from lahar.scheduler.model import Model
from lahar.scheduler.state.state import State


class SequenceOptions(NamedTuple):
    carry: Mapping[str, str]
    """Empty for a model that has no state."""
    most: int
    idle_seconds: float


@dataclass
class _Sequence:
    state: State | None = None
    """None until the request that starts the sequence has succeeded."""
    last_used: float = 0


@dataclass
class _Queue:
    """The requests for one id that are running or waiting to."""

    lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    length: int = 0


class Sequences:
    """One model's open sequences.

    The requests for one id take turns, in the order of their arrival. A request changes its sequence only by
    succeeding, so overlapping requests have the effect that the successful ones would have had one after another.
    """

    def __init__(self, model: Model, options: SequenceOptions) -> None:
        self._model, self._options = model, options
        self._open: dict[int | str, _Sequence] = {}
        self._queues: defaultdict[int | str, _Queue] = defaultdict(_Queue)

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, key: int | str) -> bool:
        return key in self._open

    @asynccontextmanager
    async def turn(self, step: SequenceStep, *, on_fork: bool) -> AsyncIterator[State]:
        """Waits for a request's turn, and yields the state to run on. If the block raises, the sequence is unchanged.

        A run that fails leaves its state as it was. So only a block that can fail after its run needs `on_fork`.
        """
        async with self._first_in_queue(step.id):
            sequence = self._find(step)
            state = before = after = sequence.state
            try:
                if step.start or not state:
                    state = self._model.state(self._options.carry)
                elif on_fork:
                    state = state.fork()
                yield state
                after = None if step.end else state
            finally:
                sequence.state, sequence.last_used = after, trio.current_time()
                if not after:
                    del self._open[step.id]
                for unused in filter(None, {before, state} - {after}):
                    unused.close()

    async def expire(self) -> None:
        """Ends the sequences that have had no request for too long, until it is cancelled."""
        idle = self._options.idle_seconds
        while True:
            now = trio.current_time()
            ends = {key: x.last_used + idle for key, x in self._open.items() if key not in self._queues}
            for key in (key for key, end in ends.items() if end <= now):
                if state := self._open.pop(key).state:
                    state.close()
            await trio.sleep_until(min((end for end in ends.values() if end > now), default=now + idle))

    @asynccontextmanager
    async def _first_in_queue(self, key: int | str) -> AsyncIterator[None]:
        queue = self._queues[key]
        queue.length += 1
        try:
            async with queue.lock:
                yield
        finally:
            queue.length -= 1
            if not queue.length:
                del self._queues[key]

    def _find(self, step: SequenceStep) -> _Sequence:
        """Returns the request's sequence. A new one counts towards the limit from here on."""
        if step.id not in self._open and not step.start:
            raise InputError(
                f"there is no sequence {shown(step.id)}. A sequence begins with 'sequence_start', and is over after "
                f"'sequence_end' or {self._options.idle_seconds:g} idle seconds."
            )
        if step.id not in self._open and len(self._open) >= self._options.most:
            problem = f"the model has {len(self._open)} sequences, which is the most. End one, or try again later."
            raise HTTPException(503, problem, {"Retry-After": "1"})
        return self._open.setdefault(step.id, _Sequence())
