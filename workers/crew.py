"""What the scheduler sees of a device: memory to allocate, and workers that run segments."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

from lahar.graphs.target import Target
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Segment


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
    ) -> None:
        """Runs the segments. However it ends, the device is done with the blocks by then.

        Work that has a `key` is prepared once, and replayed when the same key comes with the same blocks.
        """
