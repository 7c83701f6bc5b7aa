"""Rebuilds values under a rule."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from lahar.graphs.values import Value, ancestry, make, within_layer

Rule: TypeAlias = Callable[[Value, Counter[Value]], Value | None]
"""From a value whose inputs have been rewritten, and the number of readers that each input has, to its replacement."""


def rewrite(results: Sequence[Value], rule: Rule) -> list[Value]:
    """Applies the rule to every value that is not folded, inputs first."""
    order = ancestry(results, lambda value: value.folded)
    readers = Counter(results) + Counter(x for value in order for x in value.inputs)
    new: dict[Value, Value] = {}
    for old in order:
        value = old
        if not old.folded:
            with within_layer(old.layer):
                if (inputs := tuple(new[x] for x in old.inputs)) != old.inputs:
                    value = make(old.primitive, inputs, old.shape, old.dtype)
                value = rule(value, readers) or value
        new[old] = value
        if value is not old:
            readers[value] += readers[old]
    return [new[value] for value in results]
