"""Programs and their schedules on disk, so that a later process need not trace and compile again.

A stage has a few numbered entries, one for each program that its guards have called for. The key covers the graph, the
stage, the target and Lahar's source. An entry has two parts, and the second is unpacked only if the first holds:

    the inputs' shapes, the guards and the pinned inputs; the digest of each weight that the compiler looked into
    the program and its schedule, in which layers and weights are references to the graph's own

A parameter counts only by its type and shape, so the program's assumptions are checked against the reader's parameters.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any

import msgpack
import numpy as np

from lahar import scheduler
from lahar.graphs.cache import disk
from lahar.graphs.cache.fingerprints import SAMPLED, Fingerprint, digest
from lahar.graphs.cache.objects import Reader, Writer
from lahar.graphs.collector import collecting_seldom
from lahar.graphs.ir.constants import Assumption
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import CONTAINERS, Layer, LayerGraph, TensorType
from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.primitives import Epoch, Parameter, Primitive, Walk
from lahar.graphs.ir.recurrence import Turn
from lahar.graphs.ir.sizes import Guard
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.program import Program
from lahar.graphs.tracing.carry import Carried
from lahar.graphs.tracing.stages import Body, Cut, Stage
from lahar.graphs.tracing.traces import Pooling, Stacking, Trace
from lahar.scheduler.planning.arena import Lifetime
from lahar.scheduler.planning.schedule import Schedule
from lahar.scheduler.runtime.feeds import Feeds
from lahar.shaders.cache import GENERATOR

FEWEST_LAYERS = 64
"""A smaller stage compiles in a few milliseconds, and is not worth a file."""

FEWEST_WITH_PARAMETERS = 16
"""A stage with parameters serves other weights too, as when each block of a transformer is a graph of its own."""

ENTRIES = 8
"""For one stage."""

SOURCE = GENERATOR + disk.source_digest(scheduler) + np.__version__

_CLASSES = (
    *(Assumption, Body, Carried, Cut, Guard, Layer, Layout, Lifetime, Pooling, Program),
    *(Schedule, Stacking, Stage, Step, TensorType, Trace, Turn, Value, Walk, *CONTAINERS.values()),
)


class ProgramCache:
    """One graph's entries. `settings` is all else that decides its programs, such as the target."""

    def __init__(self, graph: LayerGraph, settings: object) -> None:
        self._graph, self._settings = graph, settings
        self.unsaved: deque[Callable[[], None]] = deque()
        """Each writes one entry. That takes a good part of the time of compiling, so it is left until after the run."""

    def key(self, stage: Stage, details: object) -> str | None:
        """None for a stage that is not cached."""
        if not _is_worth_a_file(stage):
            return None
        writer = Writer(self._fingerprint.parts)
        writer.add(stage)
        return repr([SOURCE, self._fingerprint.key, self._settings, details, disk.digest(msgpack.packb(writer.rows))])

    def find(self, key: str, feeds: Feeds, epoch: Epoch) -> tuple[Program, Schedule] | None:
        parts: list[Any] = self._fingerprint.parts
        for digests, head_rows, head, body_rows, body in self._entries(key):
            reader = Reader(parts, [*_CLASSES, *_subclasses(Primitive)])
            reader.read(head_rows)
            if reader.objects[head].bind(feeds.shapes, feeds.arrays) and all(digest(parts[n]) == x for n, x in digests):
                reader.read(msgpack.unpackb(body_rows, use_list=False))
                found: tuple[Program, Schedule] = reader.objects[body]
                if all(x.holds(epoch) for x in found[0].assumptions):
                    return found
        return None

    def keep(self, key: str, program: Program, schedule: Schedule, read: dict[int, Array]) -> None:
        """Adds a program to `unsaved`. `read` has the arrays that the compiler looked into, by their ids."""
        numbered = enumerate(self._fingerprint.parts)
        digests = [(n, digest(read[id(x)])) for n, x in numbered if id(x) in read and read[id(x)].size > SAMPLED]
        self.unsaved.append(partial(self._write, key, program, schedule, digests))

    @collecting_seldom()
    def _write(self, key: str, program: Program, schedule: Schedule, digests: list[tuple[int, bytes]]) -> None:
        parts = self._fingerprint.parts
        writer = Writer(parts)
        head = writer.add(program.guarded.only_guards())
        split, body = len(writer.rows), writer.add((program, schedule))
        entry = [digests, writer.rows[:split], head, msgpack.packb(writer.rows[split:]), body]
        free = next(number for number in count() if number == ENTRIES or not disk.has("programs", f"{key} {number}"))
        disk.keep("programs", f"{key} {free if free < ENTRIES else secrets.randbelow(ENTRIES)}", msgpack.packb(entry))

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._graph)

    def _entries(self, key: str) -> Iterator[Any]:
        for number in range(ENTRIES):
            if data := disk.read("programs", f"{key} {number}"):
                yield msgpack.unpackb(data, use_list=False)


def _is_worth_a_file(stage: Stage) -> bool:
    has_parameters = (isinstance(x.attributes.get("value"), Parameter) for x in stage.layers)
    return len(stage.layers) >= FEWEST_LAYERS or (len(stage.layers) >= FEWEST_WITH_PARAMETERS and any(has_parameters))


def _subclasses(kind: type[Primitive]) -> Iterable[type]:
    return [kind, *(below for child in kind.__subclasses__() for below in _subclasses(child))]
