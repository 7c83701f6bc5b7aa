"""One of an engine's devices, with all that its models share there."""

import time
from dataclasses import dataclass, field

from lahar.scheduler.memory.reclaimer import Reclaimer
from lahar.scheduler.memory.tensors import DeviceTensors
from lahar.scheduler.memory.weights import WeightStore
from lahar.workers.backend import Backend


@dataclass(eq=False)
class Device:
    """A backend, with the tensors, the weights and the reclaimer that all models on it share."""

    backend: Backend
    tensors: DeviceTensors
    weights: WeightStore
    reclaimer: Reclaimer
    pending: list[float] = field(default_factory=list)
    """The expected seconds of each unfinished run. They are kept only if the engine has other devices."""
    busy_since: float = 0
    """When the device last finished a run, or stopped being idle."""

    def backlog(self) -> float:
        """Returns how many more seconds the unfinished runs should take.

        A run that is overdue is taken to need as long again, so a device that has stalled gets no more work.
        """
        return abs(sum(self.pending) - (time.perf_counter() - self.busy_since)) if self.pending else 0
