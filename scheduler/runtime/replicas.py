"""A model's replicas, one on each of an engine's devices, and the choice of the one that would finish a run first.

Each replica records the seconds that its last few runs took for each element that was fed. The least of those figures
is its estimate, since compiling and other programs only ever add time. A device's backlog is what its unfinished runs
should take by those estimates. A run goes where the backlog and its own time add up to the least:

    fast card   |██ ██ ██ ░░|
    slow GPU    |░░░░░░░░░░░░░░░░|      so this one gets work only once the other's queue is that long

A replica that has no estimate yet takes one run at a time, whenever its device is idle.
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
    """A model's executable on one device, and how fast its last runs there were."""

    device: Device
    executable: Executable
    seconds_per_element: deque[float] = field(default_factory=lambda: deque(maxlen=TIMED_RUNS))

    def seconds(self, elements: int) -> float:
        """Estimates how long a run of this size would take. A first run is mostly compiling, so this needs two."""
        if len(self.seconds_per_element) > 1:
            return min(self.seconds_per_element) * elements
        return math.inf if self.device.pending else 0


class Replicas:
    """A model's replicas, in the order of the engine's devices."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.all = replicas
        self.first = replicas[0].executable
        """The executable on the first device. It serves for whatever needs no particular device, such as tracing."""

    def usable(self) -> list[Replica]:
        """Returns the replicas whose devices are not lost. If all are, it returns the first, which reports the loss."""
        return [x for x in self.all if not x.device.backend.lost] or [self.all[0]]

    def executable_holding(self, given: Iterable[object]) -> Executable | None:
        """Returns the executable on the device of the first tensor in `given`, or None if there is no tensor."""
        tensors = (x for x in given if isinstance(x, Tensor))
        return next((x.executable for tensor in tensors for x in self.all if x.device.tensors.has(tensor)), None)

    def close(self) -> None:
        for replica in self.all:
            replica.executable.close()

    async def run(self, perform: Callable[[Executable], Awaitable[T]], elements: int) -> T:
        """Performs a run of this size on the best device. If that device is lost or has no room, another takes it."""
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
    """Performs a run, and records its speed. Runs that overlap share the device, so each is charged only its share."""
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
