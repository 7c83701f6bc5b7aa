"""How a run of neighbouring elements is shared among lanes, so that their loads merge."""

from typing import NamedTuple

from lahar.graphs.sizes import Size
from lahar.graphs.target import Target


class Spread(NamedTuple):
    """`lanes` invocations take `each` elements apiece: in turns if `interleaved`, and otherwise side by side."""

    lanes: int
    each: int
    interleaved: bool = False

    def __str__(self) -> str:
        return f"{self.lanes}×{self.each}"

    @property
    def width(self) -> int:
        return self.lanes * self.each

    def indices(self, run: Size, lane: Size) -> list[Size]:
        offsets = [self.lanes * i + lane if self.interleaved else self.each * lane + i for i in range(self.each)]
        return [run * self.width + offset for offset in offsets]


def spread(target: Target, vectors: int) -> Spread:
    """For a whole workgroup. Where a subgroup loads as one vector, it takes `vectors` of them."""
    return Spread(target.subgroup, vectors, True) if target.uniform_pointers else Spread(64, target.quantum)
