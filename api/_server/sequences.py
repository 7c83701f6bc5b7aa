"""Triton's sequence extension: the requests that share a `sequence_id` run on one state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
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


@dataclass(eq=False)
class _Sequence:
    state: State
    last_used: float = 0
    requests: int = 0
    """Those that are running or waiting to. A sequence that has any is not idle."""


class Sequences:
    """One model's. A request that fails, or whose client leaves, changes none of them."""

    def __init__(self, model: Model, options: SequenceOptions) -> None:
        self._model, self._options = model, options
        self._open: dict[int | str, _Sequence] = {}

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def state(self, step: SequenceStep) -> Iterator[State]:
        before = self._open.get(step.id)
        sequence = self._open[step.id] = self._start(replacing=before) if step.start else self._known(step, before)
        sequence.requests += 1
        survivor = before
        try:
            yield sequence.state
            survivor = None if step.end else sequence
        finally:
            sequence.requests -= 1
            sequence.last_used = trio.current_time()
            # A state that is no longer listed is freed once the last request that uses it has let go.
            if self._open.get(step.id) is sequence:
                del self._open[step.id]
                self._open.update({step.id: survivor} if survivor else {})

    async def expire(self) -> None:
        """Ends the sequences that have been idle too long, until it is cancelled."""
        idle = self._options.idle_seconds
        while True:
            now = trio.current_time()
            ends = {key: x.last_used + idle for key, x in self._open.items() if not x.requests}
            for key in (key for key, end in ends.items() if end <= now):
                self._open.pop(key).state.close()
            await trio.sleep_until(min((end for end in ends.values() if end > now), default=now + idle))

    def _start(self, replacing: _Sequence | None) -> _Sequence:
        if not replacing and len(self._open) >= self._options.most:
            problem = f"the model has {len(self._open)} sequences, which is the most. End one, or try again later."
            raise HTTPException(503, problem, {"Retry-After": "1"})
        return _Sequence(self._model.state(self._options.carry))

    def _known(self, step: SequenceStep, sequence: _Sequence | None) -> _Sequence:
        if not sequence:
            raise InputError(
                f"there is no sequence {shown(step.id)}. A sequence begins with 'sequence_start', and is over after "
                f"'sequence_end' or {self._options.idle_seconds:g} idle seconds."
            )
        return sequence
