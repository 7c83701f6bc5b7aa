"""A step, which is what one kernel computes, and the tests for values that cost a step nothing."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lahar.graphs.ir.primitives import Map, MatMul, Reduce, Reshape, View, Walk
from lahar.graphs.ir.values import Value, evaluate

Path: TypeAlias = tuple[Value, ...]
"""The values that change coordinates on the way from a step's result to one of its members."""


@dataclass(frozen=True, eq=False)
class Step:
    """A group of values that one kernel computes, from stored operands to stored results. Fusion makes the steps."""

    results: tuple[Value, ...]
    """The values that the step stores. There are several for a primitive such as a sort, and for joined scatters."""
    members: tuple[Value, ...]
    """All the values that the step computes, inputs first and results last."""
    operands: tuple[Value, ...]
    """The stored values that the step reads."""
    core: Value | None
    """The step's matmul, its scan or one of its reductions. The kernel divides this value among its lanes.

    The elementwise work between the core and the result is the *epilogue*.
    """
    path: Path
    """The rearrangements between the result and the core."""

    @property
    def result(self) -> Value:
        """The first result, which is usually the only one."""
        return self.results[0]

    @property
    def tensors(self) -> tuple[Value, ...]:
        """The results and then the operands. A kernel numbers them in this order."""
        return self.results + self.operands

    @property
    def overwrites(self) -> dict[Value, Value]:
        """Maps each result that is changed in place to the operand that it starts as.

        The plan gives the two the same memory if nobody else needs the operand, and otherwise copies it first.
        """
        return {x: x.inputs[x.primitive.overwrites] for x in self.results if x.primitive.overwrites is not None}

    @property
    def matmuls(self) -> list[Value]:
        """The step's matmuls. If there are two they are *twins*, which share their left side and their epilogue.

        A gated unit's gate and up projections are twins.
        """
        return [x for x in self.members if isinstance(x.primitive, MatMul)]

    @property
    def prologue(self) -> list[Value]:
        """The sums of a norm that the step's matmul applies to its one row, in order. Each is a single number."""
        is_matmul = self.core is not None and isinstance(self.core.primitive, MatMul)
        return [x for x in self.members if is_matmul and isinstance(x.primitive, Reduce)]

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(member.layer for member in self.members if member.layer))


def is_literal(value: Value) -> bool:
    """Whether a value is one constant number, which a kernel holds in its code."""
    return value.folded and value.shape.count(1) == value.rank and not value.replaceable


def is_zero(value: Value) -> bool:
    """Whether a value is a literal zero, perhaps broadcast."""
    source = value.inputs[0] if isinstance(value.primitive, View) else value
    return is_literal(source) and not evaluate(source).any()


def zeroes_nan(value: Value) -> bool:
    """Whether a value is where(x != x, 0, x), in the form that IsNaN is traced to."""
    if value.primitive != Map("where") or value.inputs[0].primitive != Map("xor"):
        return False
    condition, zero, x = value.inputs
    same, true = condition.inputs
    true = true.inputs[0] if is_view(true) else true
    is_nan = (same.primitive, same.inputs) == (Map("equal"), (x, x)) and is_literal(true) and evaluate(true).all()
    return bool(is_nan and is_zero(zero))


def is_view(value: Value) -> bool:
    return isinstance(value.primitive, (View, Reshape))


def without_views(value: Value) -> Value:
    """Returns the value that lies beneath any views and reshapes."""
    while is_view(value):
        value = value.inputs[0]
    return value


def is_free(value: Value) -> bool:
    """Whether every reader may as well compute a value again: it is a view, or fp16 widened to fp32."""
    if not isinstance(primitive := value.primitive, Map):
        return is_view(value)
    casts = primitive.function == "cast" and not value.folded
    return casts and value.inputs[0].dtype == np.float16 and value.dtype == np.float32


def rearranges(value: Value) -> bool:
    """Whether a value is a view or reshape that shows each element of its input exactly once."""
    if not isinstance(view := value.primitive, View):
        return isinstance(view, Reshape)
    shown = [(walk, size) for walk, size in zip(view.walks, value.shape, strict=True) if size != 1]
    whole = [(Walk(axis), size) for axis, size in enumerate(value.inputs[0].shape) if size != 1]
    return len(shown) == len(whole) and set(shown) == set(whole)
