"""The two ways to join requests into one run. The requests' trace decides which applies, if either does.

concatenated   along the batch's own axis, where that is proven not to mix rows (tracing/batching_proof.py)
stacked        along a new axis, which no primitive can mix (tracing/stacking.py). This serves what the proof cannot
               cover: states, random draws, and graphs that run in several stages.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from lahar.graphs.errors import InputError
from lahar.graphs.ir.constants import RANDOM
from lahar.graphs.ir.sizes import recording_guards
from lahar.graphs.tracing.batching_proof import BatchAxes, batch_axes
from lahar.graphs.tracing.carry import NotPooled
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import NotStackable, Trace
from lahar.scheduler.requests import concatenating
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.state.states import States

logger = logging.getLogger("lahar")


@dataclass(frozen=True)
class BatchKind:
    """A request's class for batching. Requests may share a batch only if their kinds are equal."""

    trace: Trace
    key: Hashable
    axes: BatchAxes | None = field(default=None, compare=False)
    """The axes to concatenate along. If this is None, the requests are stacked."""


def is_stacked(trace: Trace) -> bool:
    return bool(trace.pooling or trace.cut or RANDOM in trace.supplied)


def why_not_joined(stage: Stage, trace: Trace) -> str | None:
    """Returns why requests with this trace of their first stage cannot share a batch, or None if it shows no reason."""
    if not is_stacked(trace):
        return found if isinstance(found := batch_axes(trace), str) else None
    from lahar.graphs.tracing.stacking import stacked

    try:
        with recording_guards():
            stacked(trace, stage, 2)
    except NotStackable as error:
        return str(error)
    return None


class Classifier:
    """Finds the kind of each of one model's requests. `executable` traces the requests that have no state."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._reasons: set[str] = set()
        self._never_batched: WeakSet[Trace] = WeakSet()
        self._axes: WeakKeyDictionary[Trace, BatchAxes | str] = WeakKeyDictionary()

    async def kind_of(self, request: Request, states: States | None) -> BatchKind | None:
        """Returns the request's kind, or None if the request must run alone.

        As side effects, it pads the request, counts its rows, and holds its state's contents.
        """
        if request.turn and states:
            return await self._kind_on_state(request, states)
        trace = await self._pad(request) or await self._executable.full_trace(request.feeds)
        feeds = request.feeds
        if is_stacked(trace):
            request.rows = concatenating.declared_rows(self._executable.graph, feeds)
            return (
                None
                if trace in self._never_batched or feeds.containers
                else BatchKind(trace, tuple(feeds.shapes.values()))
            )
        if request.max_batch == 1 or not (axes := self._proven_axes(trace)):
            return None
        request.rows = concatenating.row_count(feeds, axes)
        return BatchKind(trace, concatenating.batch_key(feeds, axes), axes)

    def never_batch(self, trace: Trace, reason: str) -> None:
        """Makes the requests with this trace run one at a time from now on. Each reason is logged once."""
        self._never_batched.add(trace)
        if reason not in self._reasons:
            self._reasons.add(reason)
            what = "states" if trace.pooling else "items"
            logger.warning("%s runs its %s one at a time, because %s", self._executable.name, what, reason)

    async def _kind_on_state(self, request: Request, states: States) -> BatchKind | None:
        assert request.turn
        if (before := await states.hold_contents(request.turn, request.feeds)).unpooled:
            return None
        try:
            trace, sizes = await states.executable.executor.compiler.trace(*before.with_feeds(request.feeds))
        except NotPooled:
            return None
        return None if trace in self._never_batched else BatchKind(trace, trace.batch_key(sizes))

    def _proven_axes(self, trace: Trace) -> BatchAxes | None:
        """Returns the trace's batch axes if its rows are proven independent, and otherwise None."""
        if not (found := self._axes.get(trace)):
            found = self._axes[trace] = batch_axes(trace)
        if isinstance(found, str):
            self.never_batch(trace, found)
            return None
        return found

    async def _pad(self, request: Request) -> Trace | None:
        """Switches the request to its padded feeds and returns their trace, if that holds for the unpadded ones too."""
        if request.padded is None:
            return None
        try:
            trace = await self._executable.full_trace(request.padded)
        except InputError:
            return None
        if not trace.is_whole or not (sizes := trace.bind(request.feeds.shapes, request.feeds.arrays)):
            return None
        request.feeds, request.padded = request.padded, None
        request.unpadded = {name: sizes.shape(x.shape) for name, x in trace.outputs.items()}
        return trace
