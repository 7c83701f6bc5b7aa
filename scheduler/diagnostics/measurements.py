"""What a profile is made of, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class ProfileStep:
    """One step of a `Profile`."""

    name: str
    """The name of the layer that does most of the step's work."""
    operator: str
    layers: tuple[str, ...]
    kernel: str
    dispatches: int = 0
    workgroups: int = 0
    """The workgroups of all the step's dispatches."""
    worker: str
    start: float = 0
    """Seconds since the run's first command began."""
    seconds: float = 0
    operations: int = 0
    bytes: int = 0
    """The least that the step must read and write."""
    scratch_bytes: int = 0
    alive: tuple[str, ...] = field(default=(), repr=False)
    """The stage's tensors that are alive after the step."""
    disposed: tuple[str, ...] = ()
    live_bytes: int = 0
    """How much of the arena is in use during the step."""
    used: int = 0
    """`used`, `busy`, `free` and `total` are as in `engine.memory()`, but only the arena's live part counts as used."""
    busy: int = 0
    free: int = 0
    total: int = 0

    @property
    def operations_a_second(self) -> float:
        return self.operations / self.seconds if self.seconds else 0.0

    @property
    def bytes_a_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0


class ArenaSlot(NamedTuple):
    """A tensor, or a step's scratch space, in the arena from its `first` step to its `last`."""

    name: str
    kind: str
    offset: int
    size: int
    first: int
    last: int
    computed: bool


class TimedTransfer(NamedTuple):
    """A copy into or out of the device's memory."""

    name: str
    worker: str
    start: float
    seconds: float
    size: int


@dataclass(frozen=True, eq=False)
class Measurements:
    """The fields of `lahar.Profile`, which adds the methods that write them out."""

    device: str
    steps: tuple[ProfileStep, ...] = field(repr=False)
    """The steps in the plan's order, stage after stage."""
    seconds: float
    """The time of all the steps together."""
    peak: int
    """`peak`, `device_peak` and `host_peak` are the engine's highest figures so far, as in `engine.memory()`."""
    device_peak: int
    host_peak: int

    _slots: tuple[ArenaSlot, ...] = field(repr=False)
    _transfers: tuple[TimedTransfer, ...] = field(repr=False)


def operator_totals(profile: Measurements) -> list[dict[str, Any]]:
    """Returns the steps' totals for each operator, costliest first."""
    groups: dict[str, list[ProfileStep]] = {}
    for step in profile.steps:
        groups.setdefault(step.operator, []).append(step)
    totals: list[dict[str, Any]] = [
        {"operator": operator, "steps": len(steps)}
        | {key: sum(getattr(step, key) for step in steps) for key in ("seconds", "operations", "bytes")}
        for operator, steps in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["seconds"])
