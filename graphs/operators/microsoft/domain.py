"""What the operators of `com.microsoft` share."""

from functools import partial

from lahar.graphs.ir.values import Value, present
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

microsoft = partial(operator, domain="com.microsoft", since=1)


def wide_sum(x: Value, *optional: Value | None) -> Value:
    """Adds those that are given, in fp32 at least: a sum inside a fused operator may be too large for fp16."""
    return sum(map(widened, present(optional)), widened(x))
