"""What a pass is, and how to make one from a rule that replaces single values."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from types import UnionType
from typing import NamedTuple, TypeAlias

from lahar.graphs.ir.primitives import ParameterRead, Primitive
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, toposort, with_inputs, within_layer


class Context(NamedTuple):
    """What a rule may know besides the value itself."""

    target: Target
    readers: Counter[Value]
    """How many times each value is read, by others or as a result."""


Rule: TypeAlias = Callable[[Value, Context], Value | None]
"""A function from a value, whose inputs have been rewritten, to its replacement or to None to leave it.

A rule that evaluates a parameter leaves the value too, unless it does so through an `assumable` function.
"""

Kinds: TypeAlias = type[Primitive] | UnionType

Pass: TypeAlias = Callable[[Sequence[Value], Target], list[Value]]
"""A function from a program's results to equivalent ones. Most passes are a rule under `rewriting`."""


def rewriting(rule: Rule, on: Kinds = Primitive) -> Pass:
    """Returns a pass that applies a rule to the values whose primitives are of the kinds `on`."""
    return partial(_rewrite, rule, on)


class SortedResults(list[Value]):
    """A list of results that also holds the values behind them, sorted, with their counts of readers.

    Most passes change nothing in a given graph. They return this list as it is, so the next pass need not sort again.
    """

    def __init__(self, results: Sequence[Value]) -> None:
        super().__init__(results)
        order = toposort(results, attrgetter("folded"))
        self.readers = Counter(chain(results, *[value.inputs for value in order]))
        self.unfolded = [value for value in order if not value.folded]
        """The values that are not folded, inputs first."""
        self.kinds = {type(value.primitive) for value in self.unfolded}

    @classmethod
    def of(cls, results: Sequence[Value]) -> "SortedResults":
        return results if isinstance(results, SortedResults) else cls(results)


def _rewrite(rule: Rule, on: Kinds, results: Sequence[Value], target: Target) -> list[Value]:
    """Applies the rule to the values that are not folded, inputs first."""
    surveyed = SortedResults.of(results)
    kinds, context = {kind for kind in surveyed.kinds if issubclass(kind, on)}, Context(target, surveyed.readers)
    new: dict[Value, Value] = {}
    replaced = new.keys()
    for old in surveyed.unfolded if kinds else ():
        value = old
        if new and not replaced.isdisjoint(old.inputs):
            value = with_inputs(old, [new.get(x, x) for x in old.inputs])
        if type(old.primitive) in kinds:
            with within_layer(old.layer):
                try:
                    replacement = rule(value, context)
                except ParameterRead:
                    replacement = None
            value = value if replacement is None else replacement
        if value is not old:
            new[old] = value
            context.readers[value] = context.readers.get(value, 0) + context.readers[old]
    return [new.get(value, value) for value in results] if new else surveyed
