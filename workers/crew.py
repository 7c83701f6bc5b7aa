"""What the scheduler sees of a device: memory to allocate, and workers that run segments."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

from lahar.graphs.target import Target
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Segment, Span, alone


class Crew(ABC):
    name: str
    target: Target
    workers: int
    budget: int
    """How many bytes it is reasonable to take."""
    resident: bool
    """Whether the device's memory is part of this process."""

    @abstractmethod
    def allocate(self, size: int, staging: bool) -> Block: ...

    @abstractmethod
    def free(self, block: Block) -> None: ...

    @abstractmethod
    async def execute(
        self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block], key: Hashable = None
    ) -> list[Span]:
        """Runs the segments, and gives a span for each. However it ends, the device is done with the blocks by then.

        Work that has a `key` is prepared once, and replayed when the same key comes with the same blocks.
        """

    async def measure(self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block]) -> list[Span]:
        """Runs the segments with no two commands of a queue overlapping, and gives a span for each command, in order.

        A driver may compile a kernel at its first dispatch, so measure what has run before. Where the device has no
        clock of its own, as here, the host times one command at a time.
        """
        commands = [command for segment in segments for command in segment.commands]
        return [span for command in commands for span in await self.execute([alone(command)], blocks)]
