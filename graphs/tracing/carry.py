"""What a state carries from one run to the next, and how that is placed in pools. All of it is plain data.

A carried tensor is cut into *rows* along the axis that it grows on, or is one row if it does not grow. Every state's
rows of that tensor are in one *pool*, in any order, and a state is only a list of row numbers:

    pool of past.0.key    [ a0 | b0 | a1 | a2 | b1 |    | c3 |    ]        a = [0, 2, 3]     b = [1, 4]
                                                                           c = [0, 2, 3, 6], a fork of a

A row never changes while a state lists it. So a run writes only fresh rows, one that fails has changed nothing, and a
fork copies only the list. A sliding window drops rows from the front of its list. Tensors that grow alike, as all of a
KV cache's do, form a *group* and share their lists.
"""

import re
from collections.abc import Container
from typing import NamedTuple, TypeAlias

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.ir.sizes import Shape, Size


class Carried(NamedTuple):
    """One tensor of a state: an `output` of each run, which becomes an `input` of the next."""

    output: str
    input: str
    dtype: DType
    axis: int | None
    """The axis that the tensor grows on, or None if it does not grow."""
    row: tuple[int, ...]
    """The tensor's shape without that axis."""
    may_be_omitted: bool
    """Whether an empty output means that the tensor stays as it is."""

    @property
    def pool(self) -> str:
        """The name of the tensor's pool, as an input and as an output."""
        return f"#pool {self.input}"

    @property
    def appended(self) -> str:
        """The name of the input that stands for the tensor once an earlier stage of the run has appended to it."""
        return f"#appended {self.input}"

    def shape(self, length: Size) -> Shape:
        return self.row if self.axis is None else (*self.row[: self.axis], length, *self.row[self.axis :])


Carry: TypeAlias = tuple[tuple[Carried, ...], ...]
"""The tensors that a state keeps in pools, in their groups."""


class GroupInputs(NamedTuple):
    """The names of the inputs that tell a run about one group."""

    capacity: str
    """How many rows the pools have."""
    length: str
    """How many rows the state has."""
    added: str
    """How many fresh rows the run's earlier stages have appended."""
    dropped: str
    """How many rows the run's earlier stages have dropped from the front."""
    rows: str
    """The rows to read: the state's, and then the fresh ones if those are appended."""
    fresh: str
    """The rows to write. A negative one is skipped."""

    @classmethod
    def of(cls, group: int) -> "GroupInputs":
        return cls(*(f"#{name} {group}" for name in ("capacity", "length", "added", "dropped", "rows", "fresh")))


class NotPooled(Exception):
    """This run cannot keep its state in pools. The message says why."""


class NotAppended(NotPooled):
    """The run's feeds made it do more than append to its state, as the trace assumed.

    Other runs may still be pooled.
    """


def usual_carry(graph: LayerGraph) -> dict[str, str]:
    """Pairs each output named `present…` with the input named `past…`, as exporters name a KV cache."""
    inputs = {re.sub(r"past(_key_values)?", "present", name): name for name in graph.inputs if "past" in name}
    return {name: inputs[name] for name in graph.outputs if name in inputs}


def may_be_omitted(output: str, inputs: Container[str]) -> bool:
    """Whether a carried output, if it is empty, only stands for its input. `inputs` are the graph's.

    Optimum merges a decoder's first run and its later ones into the branches of an If. The first computes the keys and
    values of cross-attention, and the later ones give empty tensors in their place.
    """
    return "use_cache_branch" in inputs or output.endswith((".encoder.key", ".encoder.value"))
