"""A schedule, as plain data. order.py makes it."""

from dataclasses import dataclass

from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.scheduler.planning.arena import Lifetime


@dataclass(frozen=True)
class Schedule:
    """The order of a program's steps, and what follows from it for their tensors. No size affects it once made."""

    steps: tuple[Step, ...]
    queues: tuple[int, ...]
    """Which of a run's queues takes each step."""
    disposed: tuple[tuple[Value, ...], ...]
    """For each step, the tensors that it is the last to read."""
    lifetimes: dict[Value, Lifetime]
    """The lifetime of each input and of every step's results."""
    in_place: tuple[tuple[Value, ...], ...]
    """Chains of values, in which each may overwrite the one before it because its step is that one's last consumer."""
    streamed: tuple[tuple[int, tuple[Value, ...]], ...] = ((0, ()),)
    """For each phase, the place of its first step and the weights that are copied in for it (streaming.py)."""
