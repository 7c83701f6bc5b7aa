"""The backend protocol: all that the scheduler knows of a device. It allocates memory and executes segments."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.sizes import NO_SIZES, Sizes
from lahar.graphs.ir.target import Target
from lahar.shaders.kernel import Kernel
from lahar.workers.commands import BlockName, Segment, Span, single_command_segment


@dataclass(eq=False)
class Allocation:
    """Memory as the driver hands it out. Drivers allow few of these, so the scheduler cuts them into blocks."""

    size: int
    staging: bool
    """Whether it is host memory that the device copies to and from."""
    mapped: Array | None
    """The allocation's bytes, if the host can reach them."""


class Block(NamedTuple):
    """A range of an allocation. It holds one arena, one bundle of weights, one device tensor or one staging area."""

    allocation: Allocation
    offset: int
    size: int

    def array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of mapped memory, which must not outlive the block."""
        assert self.allocation.mapped is not None
        return np.ndarray(shape, dtype, self.allocation.mapped, self.offset + offset)


class Backend(ABC):
    """One open device: a Vulkan device, or the host with NumPy."""

    name: str
    target: Target
    workers: int
    budget: int
    """How many bytes the engine may allocate, unless the user sets a limit."""
    in_process_memory: bool
    """Whether the device's memory is part of this process."""
    place: Literal["device", "host"]
    """Which side reports count the device's memory on."""
    most_stages: int = 0
    """The most stages or phases that any model has had. The backend keeps enough recorded work for them all."""
    label: str = ""
    """A suffix for the names of its workers and its memory in a trace, if the engine has other devices."""

    @property
    def lost(self) -> bool:
        return False

    @abstractmethod
    def allocate(self, size: int, staging: bool) -> Allocation: ...

    @abstractmethod
    def free(self, allocation: Allocation) -> None: ...

    @abstractmethod
    async def execute(
        self,
        segments: Sequence[Segment],
        blocks: Mapping[BlockName, Block],
        key: Hashable = None,
        sizes: Sequence[Sizes] = (NO_SIZES,),
    ) -> list[Span]:
        """Runs the segments, and returns a span for each. However it ends, the device is done with the blocks by then.

        Work that has a `key` is prepared once, and replayed when the same key comes with the same blocks. It runs once
        for each of `sizes`, in order, and the spans are then those of the last submission. It may be awaited eagerly.
        """

    def spills(self, kernels: Sequence[Kernel]) -> dict[Kernel, int]:
        """Returns how badly each kernel spills registers, if the driver tells. It compiles, so call it in a thread."""
        return {}

    def precompile(self, kernel: Kernel) -> None:  # noqa: B027
        """Lets the driver start on a kernel that has just been built. It returns at once, in any thread."""

    async def compile_kernels(self, kernels: Sequence[Kernel]) -> None:  # noqa: B027
        """Has the driver compile these kernels, so that a run need not. A failure is left for the run to report."""

    def drain(self) -> None:  # noqa: B027
        """Blocks until the device has finished all that was submitted."""

    async def measure(self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block]) -> list[Span]:
        """Runs the segments with no two commands of a queue overlapping, and gives a span for each command, in order.

        A driver may compile a kernel at its first dispatch, so measure what has run before. Where the device has no
        clock of its own, as here, the host times one command at a time.
        """
        commands = [command for segment in segments for command in segment.commands]
        return [span for command in commands for span in await self.execute([single_command_segment(command)], blocks)]
