"""What a worker is asked to do, as plain data: commands, in segments."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from lahar.graphs.sizes import Sizes
from lahar.graphs.steps import Step
from lahar.shaders.kernel import Kernel

BlockName: TypeAlias = tuple[Literal["arena", "staging", "weights", "tensor"], int]
"""A plan names blocks. Which memory they are is settled when a run leases it."""


class Region(NamedTuple):
    block: BlockName
    offset: int
    size: int


class Dispatch(NamedTuple):
    kernel: Kernel
    bindings: tuple[Region, ...]
    """One for each of the kernel's slots."""
    constants: tuple[int, ...]
    groups: int

    @property
    def reads(self) -> list[Region]:
        return [region for slot, region in zip(self.kernel.slots, self.bindings, strict=True) if slot.tensor]

    @property
    def writes(self) -> list[Region]:
        return [region for slot, region in zip(self.kernel.slots, self.bindings, strict=True) if not slot.tensor]


class Transfer(NamedTuple):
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
    result: Region
    reads: list[Region]
    """One for each operand."""

    @property
    def writes(self) -> list[Region]:
        return [self.result]


Command: TypeAlias = Dispatch | Transfer | Evaluation


@dataclass(frozen=True)
class Segment:
    """A bounded amount of work, submitted at once."""

    commands: tuple[Command, ...]
    barriers: frozenset[int] = frozenset()
    """The commands that wait for all before them on this queue, those of earlier segments included."""
    queue: int = 0
    """Which of the run's queues takes it."""
    waits: tuple[int, ...] = ()
    """Earlier segments, on other queues, that must end before it starts."""
    brief: bool = False
    """Whether it is likely to take less time than waking a thread does."""


def alone(command: Command) -> Segment:
    """A segment that waits for all before it on the first queue."""
    return Segment((command,), frozenset({0}), brief=True)


class Span(NamedTuple):
    """When one of the crew's workers did something, on the clock of `time.perf_counter`."""

    worker: int
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start
