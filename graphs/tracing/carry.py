"""What a state carries from one run to the next, and how that lies in pools. All of it is plain data.

A carried tensor is cut into *rows* along the axis that it grows on, or is one row if it does not grow. Every state's
rows of that tensor lie in one *pool*, in any order, and a state is only a list of row numbers:

    pool of past.0.key    [ a0 | b0 | a1 | a2 | b1 |    | c3 |    ]        a = [0, 2, 3]     b = [1, 4]
                                                                           c = [0, 2, 3, 6], a fork of a

A row never changes while a state lists it. So a run writes only fresh rows, one that fails has changed nothing, and a
fork copies only the list. Tensors that grow alike, as all of a KV cache's do, form a *group* and share their lists.
"""

from collections.abc import Container
from typing import NamedTuple

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Shape, Size, replaced


class Carried(NamedTuple):
    output: str
    input: str
    dtype: DType
    axis: int | None
    """The one that it grows on."""
    row: tuple[int, ...]
    """Its shape without that axis."""

    @property
    def pool(self) -> str:
        """The name of its pool, as an input and as an output."""
        return f"#pool {self.input}"

    def shape(self, length: Size) -> Shape:
        return self.row if self.axis is None else (*self.row[: self.axis], length, *self.row[self.axis :])

    @classmethod
    def of(cls, output: str, input: str, dtype: DType, axis: int | None, shape: tuple[int, ...]) -> "Carried":
        return cls(output, input, dtype, axis, shape if axis is None else tuple(map(int, replaced(shape, axis))))


class Carry(NamedTuple):
    groups: tuple[tuple[Carried, ...], ...]
    together: bool = False
    """Whether each fed input has a first axis more, for several runs on different states."""


class GroupInputs(NamedTuple):
    """The names of the inputs that tell a run about one group."""

    length: str
    """Its shape is the number of rows that the state has. It has no contents."""
    rows: str
    """The rows to read: the state's, and then the fresh ones if those are appended."""
    fresh: str
    """The rows to write. A negative one is skipped."""

    @classmethod
    def of(cls, group: int) -> "GroupInputs":
        return cls(f"#length {group}", f"#rows {group}", f"#fresh {group}")


RUN_SIZES, MOST_RUN_SIZES = "#sizes", 16
"""For several runs together, the input that has each run's own values of the sizes in which they differ."""


class NotPooled(Exception):
    """This trace cannot keep its state in pools, or cannot run for several states together. The message says why."""


def is_placeholder(output: str, shape: Shape, inputs: Container[str]) -> bool:
    """Whether a carried output only stands for its input, which is to stay as it is. `inputs` are the graph's.

    Optimum merges a decoder's first run and its later ones into the branches of an If. The first computes the keys and
    values of cross-attention, and the later ones give empty tensors in their place.
    """
    return 0 in shape and ("use_cache_branch" in inputs or output.endswith((".encoder.key", ".encoder.value")))
