"""What a step costs in time and in bytes, added up from what its members' primitives say."""

from collections import Counter

from lahar.graphs.ir.primitives import ELEMENT_OPERATIONS, Bits, Gather, Map, broadcasts
from lahar.graphs.ir.sizes import Size, Sizes
from lahar.graphs.ir.steps import Step, is_view


def effort(step: Step) -> Size:
    """Returns a step's rough time, in arithmetic operations. It only sets the length of segments."""
    stored = sum(x.count for x in step.results if x not in step.overwrites)
    return stored * ELEMENT_OPERATIONS + sum(x.primitive.effort(x) for x in step.members)


def traffic(step: Step, sizes: Sizes) -> int:
    """Returns the bytes that a step must write and read. A slice, lookup or scatter counts only what it touches."""
    wanted = Counter({x: sizes(x.count) for x in step.results})
    for member in reversed(step.members):
        for position, x in enumerate(member.inputs):
            count = part = sizes(x.count)
            if isinstance(member.primitive, Map | Bits) or broadcasts(member):
                part = -(-count * wanted[member] // max(sizes(member.count), 1))
            elif is_view(member) or (isinstance(member.primitive, Gather) and position == 0):
                part = wanted[member]
            wanted[x] = min(wanted[x] + part, count)
    for new, old in step.overwrites.items():
        wanted[old], wanted[new] = 0, sizes(new.inputs[-1].count)
    return sum(wanted[x] * x.dtype.itemsize for x in step.tensors)


def scratch(step: Step) -> Size:
    """Returns the bytes that NumPy allocates for a step. The arena leaves that much unused, so the budget holds."""
    return sum(x.primitive.scratch(x) for x in step.members)
