"""A plan: a program at one set of sizes, down to offsets and barriers. It is plain data and owns no memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.graphs.primitives import DType
from lahar.workers.segments import BlockName, Region, Segment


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
    """The feeds and outputs of a run that are device tensors, each with the number of its block."""

    feeds: tuple[tuple[str, int], ...] = ()
    outputs: tuple[tuple[str, int], ...] = ()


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
