"""A plan: a program at one set of sizes, down to offsets and barriers. It is plain data and owns no memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lahar.graphs.primitives import DType
from lahar.graphs.values import Value
from lahar.workers.segments import BlockName, Command, Region, Segment


@dataclass(frozen=True)
class PlanStep:
    layers: tuple[str, ...]
    """The layers that it computes, wholly or in part."""
    worker: str
    """`host`, or `queue 0`, `queue 1` and so on among the queues of one run."""
    disposed: tuple[str, ...]
    """The tensors whose last consumer it is."""
    scratch_bytes: int


class Port(NamedTuple):
    """Where an array enters or leaves a run."""

    region: Region
    shape: tuple[int, ...]
    dtype: DType


class Residents(NamedTuple):
    """The feeds and outputs of a run that are device tensors. Those that exist have the number of their block."""

    feeds: tuple[tuple[str, int], ...] = ()
    into: tuple[tuple[str, int], ...] = ()
    keep: tuple[str, ...] = ()


class Parts(NamedTuple):
    """A plan before it was cut into segments, for those who look at it a step at a time."""

    uploads: Sequence[Command]
    steps: Sequence[Sequence[Command]]
    downloads: Sequence[Command]
    tensors: Mapping[Value, Region]
    scratch: Sequence[Region]
    """One for each step that has any."""


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[PlanStep, ...] = field(repr=False)
    arena_bytes: int
    """What a run leases for its inputs, intermediates and outputs."""
    peak_live_bytes: int
    """The most that is alive at any one step."""
    unshared_bytes: int
    """What it would need if no memory were reused."""
    dispatches: int
    host_layers: tuple[str, ...]
    """The layers that the host computes in every run."""

    _segments: tuple[Segment, ...] = field(repr=False)
    _block_bytes: dict[BlockName, int] = field(repr=False)
    _feeds: dict[str, Port] = field(repr=False)
    _outputs: dict[str, Port] = field(repr=False)
    _checks: tuple[tuple[Port, str], ...] = field(repr=False)
    _staying: frozenset[str] = field(default=frozenset(), repr=False)
    """The outputs that are left on the device."""
    _parts: Parts = field(default=Parts((), (), (), {}, ()), repr=False)


def in_sequence(plans: Sequence[Plan], host_layers: Sequence[str]) -> Plan:
    """What the plans of a run's stages come to. The sizes are those of the largest."""
    return replace(
        max(plans, key=lambda plan: plan.arena_bytes),
        steps=tuple(step for plan in plans for step in plan.steps),
        unshared_bytes=sum(plan.unshared_bytes for plan in plans),
        dispatches=sum(plan.dispatches for plan in plans),
        host_layers=tuple(dict.fromkeys([*(name for plan in plans for name in plan.host_layers), *host_layers])),
    )
