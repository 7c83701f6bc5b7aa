"""Makes all that a user's kernel reads or writes a stored tensor, in row-major order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from lahar.graphs.ir.arrays import copy
from lahar.graphs.ir.primitives import Custom
from lahar.graphs.ir.steps import is_literal
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, within_layer
from lahar.graphs.passes.in_place import stored
from lahar.graphs.passes.rewrite import Context, rewriting


def prepare_custom(results: Sequence[Value], target: Target) -> list[Value]:
    """Stores each user kernel's inputs, and adds its unread outputs to the results, since they too need bindings."""
    calls: dict[tuple[object, ...], dict[int, Value]] = {}

    @cache
    def operand(x: Value) -> Value:
        return copy(x) if x.folded and not is_literal(x) and copy(x).folded else stored(x, may_be_fed=True)

    def rule(value: Value, context: Context) -> Value | None:
        if not isinstance(primitive := value.primitive, Custom):
            return None
        made = make(primitive, [operand(x) for x in value.inputs], dtype=value.dtype)
        return calls.setdefault((primitive.call, made.inputs), {}).setdefault(primitive.output, made)

    results = rewriting(rule, on=Custom)(results, target)
    unread = []
    for outputs in calls.values():
        some = next(iter(outputs.values()))
        primitive = some.primitive
        assert isinstance(primitive, Custom)
        with within_layer(some.layer):
            numbered = ((n, dtype) for n, (dtype, _) in enumerate(primitive.results) if n not in outputs)
            unread += [make(replace(primitive, output=n), some.inputs, dtype=dtype) for n, dtype in numbered]
    return [*results, *unread]
