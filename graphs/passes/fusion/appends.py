"""Joins scatters of one shape that do not depend on each other, so that keys and values are appended in one step."""

from collections import Counter
from collections.abc import Hashable, Sequence

from lahar.graphs.ir.primitives import Scatter
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.passes.fusion.groups import bindings


def join_appends(steps: Sequence[Step], target: Target) -> list[Step]:
    """Joins pairs of scatters. A scatter whose result no step has read yet is put off until the next one like it."""
    readers = Counter(x for step in steps for x in step.operands)
    joined: dict[Step, None] = {}
    waiting: dict[Hashable, Step] = {}
    for step in steps:
        waiting = {kind: x for kind, x in waiting.items() if x.result not in step.operands}
        result = step.result
        # If another step reads the old contents, putting the scatter off could force a copy of them.
        if isinstance(result.primitive, Scatter) and result.primitive.unique and readers[result.inputs[0]] == 1:
            kind = result.primitive, result.shape, result.inputs[2].shape
            first = waiting.pop(kind, None)
            if first is not None and _fits(both := _joined(first, step), target):
                del joined[first]
                step = both
            else:
                waiting[kind] = step
        joined[step] = None
    return list(joined)


def _fits(step: Step, target: Target) -> bool:
    """Whether a joined step fits the bindings.

    A scatter may reach all over its result, so the two share the spare ones.
    """
    each = 1 + (target.bindings - target.max_operands - 1) // 2
    return bindings(step.tensors, target) <= target.max_operands + 1 and all(
        x.count * x.dtype.itemsize <= each * target.binding_bytes for x in step.results
    )


def _joined(first: Step, second: Step) -> Step:
    members = dict.fromkeys([*first.members[:-1], *second.members[:-1], first.result, second.result])
    operands = dict.fromkeys(first.operands + second.operands)
    return Step(first.results + second.results, tuple(members), tuple(operands), None, ())
