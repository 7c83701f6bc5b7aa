"""A program as a run knows it. Its values and steps are needed only to make a plan, or to pack a weight."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from lahar.graphs.ir.constants import Assumption
from lahar.graphs.ir.values import Value, parameters_of
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.memory.weight_keys import Weight, weight_keys
from lahar.scheduler.planning.buckets import Footprint
from lahar.scheduler.planning.schedule import Schedule

if TYPE_CHECKING:
    from lahar.graphs.passes.program import Program

ScheduledProgram: TypeAlias = "tuple[Program, Schedule]"


@dataclass(frozen=True, eq=False)
class Outline:
    name: str
    """Random. The program's plans are kept under it, since two programs of one stage may order their weights apart."""
    guarded: Trace
    """Its `bind` tells which feeds the program serves."""
    trace: Trace
    """With no values behind its outputs."""
    weights: list[tuple[bytes | Value, int]]
    """Each one's key and bytes. One whose key does not last, such as a parameter, is here itself."""
    footprint: Footprint
    assumptions: tuple[Assumption, ...]
    oversized: bool
    steps: int


class LazyProgram:
    """The program and the schedule behind an outline. They are read when they are first needed, in any thread."""

    def __init__(self, read: Callable[[], ScheduledProgram]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._found: ScheduledProgram | None = None
        self._weights: list[Value] = []

    @property
    def is_read(self) -> bool:
        return self._found is not None

    def get(self) -> ScheduledProgram:
        with self._lock:
            if not self._found:
                self._found = self._read()
                self._weights = self._found[0].weights
                del self._read
            return self._found

    def weight(self, number: int) -> Value:
        self.get()
        return self._weights[number]


def weights_of(outline: Outline, details: LazyProgram) -> list[Weight]:
    """In the program's order. It may take reading those whose keys do not last."""
    keys = iter(weight_keys([x for x, _ in outline.weights if isinstance(x, Value)]))
    return [
        Weight(x, True, size, (), partial(details.weight, number))
        if isinstance(x, bytes)
        else Weight(next(keys).digest, False, size, tuple(parameters_of([x]).values()), partial(lambda x: x, x))
        for number, (x, size) in enumerate(outline.weights)
    ]
