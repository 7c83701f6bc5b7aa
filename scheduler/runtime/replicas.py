"""A model on each of an engine's devices, and the choice of the one that would finish a run first.

Each replica notes how long its device took over its last few runs, for each element that was fed. The least of those is
its pace, since compiling and other programs only ever add time. A device's backlog is what its unfinished runs should
take at their models' paces. A run goes where the backlog and its own time come to the least:

    fast card   |██ ██ ██ ░░|
    slow GPU    |░░░░░░░░░░░░░░░░|      so this one gets work only once the other's queue is that long

A replica that has no pace yet takes one run at a time, whenever its device is idle.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lahar.graphs.errors import DeviceLostError, OutOfMemoryError
from lahar.scheduler.memory.tensors import Tensor
from lahar.scheduler.runtime.device import Device
from lahar.scheduler.runtime.executable import Executable

T = TypeVar("T")

logger = logging.getLogger("lahar")

TIMED_RUNS = 8


@dataclass(eq=False)
class Replica:
    device: Device
    executable: Executable
    seconds_per_element: deque[float] = field(default_factory=lambda: deque(maxlen=TIMED_RUNS))

    def seconds(self, elements: int) -> float:
        """A first run is mostly compiling, so it takes two to tell."""
        if len(self.seconds_per_element) > 1:
            return min(self.seconds_per_element) * elements
        return math.inf if self.device.pending else 0


class Replicas:
    def __init__(self, each: Sequence[Replica]) -> None:
        self.all = each
        self.first = each[0].executable
        """It speaks for all in what needs no device, such as tracing."""

    def usable(self) -> list[Replica]:
        """If all are lost, the first is left to say so."""
        return [x for x in self.all if not x.device.backend.lost] or [self.all[0]]

    def executable_holding(self, given: Iterable[object]) -> Executable | None:
        """Returns the executable on the device of the first tensor among these, if there is any."""
        tensors = (x for x in given if isinstance(x, Tensor))
        return next((x.executable for tensor in tensors for x in self.all if x.device.tensors.has(tensor)), None)

    def close(self) -> None:
        for replica in self.all:
            replica.executable.close()

    async def run(self, perform: Callable[[Executable], Awaitable[T]], elements: int) -> T:
        """Performs a run of this size on the best device. If that is lost or has no room, another takes it."""
        left = self.usable()
        while True:
            replica = min(left, key=lambda x: (x.device.backlog() + x.seconds(elements), len(x.device.pending)))
            try:
                return await _timed(replica, perform, elements)
            except (DeviceLostError, OutOfMemoryError) as error:
                if not (left := [x for x in left if x is not replica and not x.device.backend.lost]):
                    raise
                logger.warning(
                    "%s goes on with other devices than %s: %s", self.first.name, replica.device.backend.name, error
                )


async def _timed(replica: Replica, perform: Callable[[Executable], Awaitable[T]], elements: int) -> T:
    """Runs that overlap share a device, so each is charged its share of the time that it took."""
    device, expected = replica.device, min(replica.seconds_per_element, default=0) * elements
    if not device.pending:
        device.busy_since = time.perf_counter()
    device.pending.append(expected)
    start, most = time.perf_counter(), len(device.pending)
    try:
        outputs = await perform(replica.executable)
        replica.seconds_per_element.append((time.perf_counter() - start) / max(most, len(device.pending)) / elements)
        return outputs
    finally:
        device.pending.remove(expected)
        device.busy_since = time.perf_counter()
