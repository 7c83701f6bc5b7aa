"""What a worker is asked to do, as plain data: commands, in segments."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from lahar.graphs.ir.sizes import Size, Sizes
from lahar.graphs.ir.steps import Step
from lahar.shaders.kernel import Kernel

BlockKind: TypeAlias = Literal["arena", "staging", "weights", "tensor"]
BlockName: TypeAlias = tuple[BlockKind, int]
"""A plan names blocks. Which memory they are is settled when a run leases it."""


class Region(NamedTuple):
    """Some bytes of a block. In a device tensor, those past the end of the block are never needed, and are left out."""

    block: BlockName
    offset: int
    size: int


class Dispatch(NamedTuple):
    """One launch of a kernel."""

    kernel: Kernel
    bindings: tuple[Region, ...]
    """The region for each of the kernel's slots."""
    constants: tuple[int, ...]
    """The kernel's push constants."""
    groups: int
    results: int = 1
    """How many of the kernel's tensors, from the first, it writes. It may read those too."""
    sizes: tuple[Size, ...] = ()
    """The words of the kernel's uniform buffer. Those that are symbolic are worked out for each run."""
    limits: tuple[Size, ...] = ()
    """If there are any, a run launches no more workgroups than the least of these."""
    planes: tuple[int, int] = (1, 1)
    """The counts of workgroups along y and z, which only a user's kernel has."""

    @property
    def reads(self) -> list[Region]:
        return [x for slot, x in zip(self.kernel.slots, self.bindings, strict=True) if slot.tensor >= self.results]

    @property
    def writes(self) -> list[Region]:
        return [x for slot, x in zip(self.kernel.slots, self.bindings, strict=True) if slot.tensor < self.results]


class Transfer(NamedTuple):
    """A copy between two regions."""

    source: Region
    destination: Region

    @property
    def reads(self) -> list[Region]:
        return [self.source]

    @property
    def writes(self) -> list[Region]:
        return [self.destination]


class Evaluation(NamedTuple):
    """A step for NumPy. Its tensors are in row-major order."""

    step: Step
    sizes: Sizes
    writes: list[Region]
    """The region of each result."""
    reads: list[Region]
    """The region of each operand."""


Command: TypeAlias = Dispatch | Transfer | Evaluation


@dataclass(frozen=True)
class Segment:
    """A bounded amount of work, submitted at once."""

    commands: tuple[Command, ...]
    barriers: frozenset[int] = frozenset()
    """The positions of the commands that wait for all before them on this queue, in earlier segments too."""
    queue: int = 0
    """Which of the run's queues takes the segment."""
    waits: tuple[int, ...] = ()
    """Earlier segments, on other queues, that must end before it starts."""
    brief: bool = False
    """Whether the segment is likely to take less time than waking a thread does."""
    repeats: int = 1
    """How many copies of the segment fit in the bound on one submission, for the iterations of a loop."""
    on_first_worker: bool = False
    """Whether it goes to the first workers, and not the idlest, since runs that write one pool must not overlap.

    Such runs take turns segment by segment, so a token waits for one piece of a prompt at most.
    """


def single_command_segment(command: Command) -> Segment:
    """Returns a segment of one command, which waits for all before it on the first queue."""
    return Segment((command,), frozenset({0}), brief=True)


class Span(NamedTuple):
    """When one of the backend's workers did something, on the clock of `time.perf_counter`."""

    worker: int
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start
