"""A step while fusion grows it: what it holds, how it reads a value, and which stored tensors it would bind."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lahar.graphs.ir.primitives import Attention, MatMul, Role
from lahar.graphs.ir.steps import Path, is_free, is_literal, is_view
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.attention import are_few_queries
from lahar.graphs.passes.fusion.survey import Survey


@dataclass(eq=False)
class Group:
    """A step while it grows, from its result backwards."""

    results: list[Value]
    operands: set[Value]
    members: int = 1
    reductions: int = 0
    """How many reductions the group holds. A core of any other kind counts as one too."""
    core: Value | None = None
    path: Path = ()
    second_core: Value | None = None
    """Attention's scores, or a matmul's twin."""

    @property
    def is_matmul(self) -> bool:
        return self.core is not None and isinstance(self.core.primitive, MatMul)

    @property
    def is_attention(self) -> bool:
        return self.core is not None and isinstance(self.core.primitive, Attention)

    @property
    def is_decoding(self) -> bool:
        """Whether the group's core is the attention of a few queries."""
        return self.core is not None and self.is_attention and are_few_queries(self.core.shape[-2])


class Use(NamedTuple):
    """One way in which a group reads a value."""

    group: Group
    path: Path
    repeats_work: bool = False
    """Whether each element is asked for many times, or is asked for where it is not wanted."""

    @property
    def in_matmul(self) -> bool:
        """Whether a matmul reads the value on one of its sides, and not in its epilogue."""
        return any(isinstance(x.primitive, MatMul) for x in self.path)

    @property
    def in_attention(self) -> bool:
        """Whether attention itself reads the value, and not the matmul of its scores or its epilogue."""
        cores = [x for x in self.path if x.primitive.role is Role.CORE]
        return self.group.is_attention and cores == [self.group.core]

    @property
    def takes_one_row(self) -> bool:
        """Whether the reader takes a single row or column of the value, and so computes little of it."""
        return not self.repeats_work and any(is_view(x) and 1 in x.shape[-2:] for x in self.path)


class Operands:
    """Finds the tensors that a step loads in order to compute a value."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._found: dict[Value, set[Value]] = {}

    def of(self, value: Value) -> set[Value]:
        """Returns what a value reads, beneath the views and the scalars that each reader computes for itself."""
        if (found := self._found.get(value)) is not None:
            return found
        found = self._found[value] = set()
        for x in value.inputs:
            while (is_free(x) and x not in self._survey.stored) or x in self._survey.scalars:
                x = next((source for source in x.inputs if not is_literal(source)), x.inputs[0])
            if x in self._survey.codes:
                found |= self.of(x)
            elif not is_literal(x) and x not in self._survey.indices:
                found.add(x)
        return found

    def after_inlining(self, value: Value, group: Group) -> set[Value]:
        """Returns what a group would read if it computed a value itself."""
        return group.operands - {value} | self.of(value)

    def unpacked(self, operands: set[Value]) -> set[Value]:
        """Returns the operands with codes, scales and zero points in place of the weights that a matmul dequantises."""
        dequantized = self._survey.dequantized
        return set[Value]().union(*(self.unpacked(self.of(x)) if x in dequantized else {x} for x in operands))


def bindings(tensors: Iterable[Value], target: Target) -> int:
    """Returns how many bindings these tensors take. A weight past the binding limit takes several, for a gather."""
    return sum(1 + (int(x.count) * x.dtype.itemsize - 1) // target.binding_bytes if x.folded else 1 for x in tensors)
