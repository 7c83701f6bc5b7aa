"""A program's outline: the part that every run needs. The rest is needed only to make a plan or to pack a weight."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from lahar.graphs.ir.assumptions import Assumption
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
    """What a run needs of a program, as plain data that can be read without importing the compiler."""

    name: str
    """A random name for the keys of the program's plans. Two programs of one stage may order their weights differently.
    """
    guarded: Trace
    """A trace with only the guards, whose `bind` tells which feeds the program serves."""
    trace: Trace
    """The program's trace, with no values behind its outputs."""
    weights: list[tuple[bytes | Value, int]]
    """Each weight's key and bytes. One whose key is not persistent, such as a parameter, has its value here instead."""
    footprint: Footprint
    assumptions: tuple[Assumption, ...]
    oversized: bool
    """Whether some tensor is too large for one allocation."""
    steps: int
    """How many steps the program has."""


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
    """Returns a program's weights in order. It may read those whose keys are not persistent."""
    keys = iter(weight_keys([x for x, _ in outline.weights if isinstance(x, Value)]))
    return [
        Weight(x, True, size, (), partial(details.weight, number))
        if isinstance(x, bytes)
        else Weight(next(keys).digest, False, size, tuple(parameters_of([x]).values()), partial(lambda x: x, x))
        for number, (x, size) in enumerate(outline.weights)
    ]
