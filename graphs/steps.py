"""A step, which is one kernel and stores one result; and the kinds of value that cost a step nothing."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lahar.graphs.primitives import Map, Reshape, View, Walk
from lahar.graphs.values import Value

Path: TypeAlias = tuple[Value, ...]
"""The values that change coordinates on the way from a step's result to one of its members."""


@dataclass(frozen=True, eq=False)
class Step:
    result: Value
    members: tuple[Value, ...]
    """What it computes, inputs first."""
    operands: tuple[Value, ...]
    """The stored values that it reads."""
    core: Value | None
    """Its product, or one of its reductions. The kernel is laid out over this, and not over the result."""
    path: Path
    """The rearrangements between the result and the core."""

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(member.layer for member in self.members if member.layer))


def is_literal(value: Value) -> bool:
    """Whether it is one number, which a kernel holds in its code."""
    return value.folded and value.count == 1


def is_view(value: Value) -> bool:
    return isinstance(value.primitive, View | Reshape)


def is_free(value: Value) -> bool:
    """Whether every reader may as well compute it again: a view, or half floats read as full ones."""
    widens = value.primitive == Map("cast") and value.inputs[0].dtype == np.float16 and value.dtype == np.float32
    return is_view(value) or (widens and not value.folded)


def rearranges(value: Value) -> bool:
    """Whether it shows each element of its input exactly once."""
    if not isinstance(view := value.primitive, View):
        return isinstance(view, Reshape)
    shown = [(walk, size) for walk, size in zip(view.walks, value.shape, strict=True) if size != 1]
    whole = [(Walk(axis), size) for axis, size in enumerate(value.inputs[0].shape) if size != 1]
    return len(shown) == len(whole) and set(shown) == set(whole)
