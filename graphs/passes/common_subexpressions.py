"""Common subexpression elimination. A decoder's layers each work out the same positions, masks and checks."""

from collections.abc import Hashable, Sequence

from lahar.graphs.ir.primitives import Input
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.rewrite import Context, rewriting


def eliminate_common_subexpressions(results: Sequence[Value], target: Target) -> list[Value]:
    firsts: dict[Hashable, Value] = {}

    def first(value: Value, context: Context) -> Value | None:
        if isinstance(value.primitive, Input):
            return None
        key = value.primitive, value.shape, value.dtype, *[x.recipe or x for x in value.inputs]
        return found if (found := firsts.setdefault(key, value)) is not value else None

    return rewriting(first)(results, target)
