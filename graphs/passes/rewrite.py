"""What a pass is, and how to make one from a rule that replaces single values."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

from lahar.graphs.ir.primitives import ParameterRead
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, toposort, within_layer


class Context(NamedTuple):
    """What a rule may know besides the value itself."""

    target: Target
    readers: Counter[Value]
    """How many times each value is read, by others or as a result."""


Rule: TypeAlias = Callable[[Value, Context], Value | None]
"""From a value whose inputs have been rewritten to its replacement, or None to leave it.

A rule that evaluates a parameter leaves the value too, unless it does so through an `assumable` function.
"""

Pass: TypeAlias = Callable[[Sequence[Value], Target], list[Value]]
"""From a program's results to equivalent ones. Most passes are a rule under `rewriting`."""


def rewriting(rule: Rule) -> Pass:
    return partial(_rewrite, rule)


class _Surveyed(list[Value]):
    """Results with what lies behind them. Most passes change nothing in a given graph, and hand this on as it is."""

    def __init__(self, results: Sequence[Value]) -> None:
        super().__init__(results)
        order = toposort(results, lambda value: value.folded)
        self.readers = Counter(chain(results, *(value.inputs for value in order)))
        self.unfolded = [value for value in order if not value.folded]


def _rewrite(rule: Rule, results: Sequence[Value], target: Target) -> list[Value]:
    """Applies the rule to every value that is not folded, inputs first."""
    surveyed = results if isinstance(results, _Surveyed) else _Surveyed(results)
    context = Context(target, surveyed.readers)
    new: dict[Value, Value] = {}
    for old in surveyed.unfolded:
        value = old
        with within_layer(old.layer):
            if new and not new.keys().isdisjoint(old.inputs):
                value = make(old.primitive, [new.get(x, x) for x in old.inputs], old.shape, old.dtype)
            try:
                replacement = rule(value, context)
            except ParameterRead:
                replacement = None
            value = value if replacement is None else replacement
        if value is not old:
            new[old] = value
            context.readers[value] += context.readers[old]
    return [new.get(value, value) for value in results] if new else surveyed
