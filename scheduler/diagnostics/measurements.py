"""What a profile is made of, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class ProfileStep:
    name: str
    """That of the layer which does most of its work."""
    operator: str
    layers: tuple[str, ...]
    kernel: str
    dispatches: int = 0
    workgroups: int = 0
    """In all its dispatches."""
    worker: str
    start: float = 0
    """Since the run's first command began."""
    seconds: float = 0
    operations: int = 0
    bytes: int = 0
    """The least that it must read and write."""
    scratch_bytes: int = 0
    alive: tuple[str, ...] = field(default=(), repr=False)
    """The tensors of its stage that are alive after it."""
    disposed: tuple[str, ...] = ()
    live_bytes: int = 0
    """How much of the arena is in use during it."""
    used: int = 0
    """With the next three, as in `engine.memory()`, except that only the live part of the arena counts as used."""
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
    """In the plan's order, stage after stage."""
    seconds: float
    """Of all the steps together."""
    peak: int
    """With the next two, the engine's highest so far."""
    device_peak: int
    host_peak: int

    _slots: tuple[ArenaSlot, ...] = field(repr=False)
    _transfers: tuple[TimedTransfer, ...] = field(repr=False)


def operator_totals(profile: Measurements) -> list[dict[str, Any]]:
    """The totals by operator, costliest first."""
    groups: dict[str, list[ProfileStep]] = {}
    for step in profile.steps:
        groups.setdefault(step.operator, []).append(step)
    totals: list[dict[str, Any]] = [
        {"operator": operator, "steps": len(steps)}
        | {key: sum(getattr(step, key) for step in steps) for key in ("seconds", "operations", "bytes")}
        for operator, steps in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["seconds"])
