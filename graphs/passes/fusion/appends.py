"""Joins scatters of one shape that do not depend on each other, so that keys and values are appended in one step."""

from collections import Counter
from collections.abc import Hashable, Sequence

from lahar.graphs.ir.primitives import Scatter
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target


def join_appends(steps: Sequence[Step], target: Target) -> list[Step]:
    """A scatter whose result no step has read yet is put off until the next one like it."""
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
            if first is not None and len((both := _together(first, step)).tensors) <= target.operands + 1:
                del joined[first]
                step = both
            else:
                waiting[kind] = step
        joined[step] = None
    return list(joined)


def _together(first: Step, second: Step) -> Step:
    members = dict.fromkeys([*first.members[:-1], *second.members[:-1], first.result, second.result])
    operands = dict.fromkeys(first.operands + second.operands)
    return Step(first.results + second.results, tuple(members), tuple(operands), None, ())
