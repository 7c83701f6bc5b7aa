"""How a run of neighbouring elements is divided among lanes, so that their loads coalesce or vectorize."""

from typing import NamedTuple

from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.target import Target


class Spread(NamedTuple):
    """`lanes` invocations take `each` elements apiece.

    With 3 lanes of 2, the elements go to lanes 0 0 1 1 2 2, or to 0 1 2 0 1 2 if `interleaved`.
    """

    lanes: int
    each: int
    interleaved: bool = False

    def __str__(self) -> str:
        return f"{self.lanes}×{self.each}"

    @property
    def width(self) -> int:
        """How many elements the lanes take together."""
        return self.lanes * self.each

    def indices(self, run: Size, lane: Size) -> list[Size]:
        """Returns the elements that `lane` takes from run number `run`, where each run is `width` long."""
        offsets = [self.lanes * i + lane if self.interleaved else self.each * lane + i for i in range(self.each)]
        return [run * self.width + offset for offset in offsets]


def spread(target: Target, vectors: int) -> Spread:
    """Returns the default spread for a whole workgroup: 64 lanes with one vector load each.

    Where a subgroup's loads become one CPU vector, it is a single subgroup that takes `vectors` such vectors.
    """
    return Spread(target.subgroup, vectors, True) if target.uniform_pointers else Spread(64, target.vector_width)
