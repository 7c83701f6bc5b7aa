"""What a step costs in arithmetic and in bytes, counted from its members."""

from collections import Counter

from lahar.graphs.primitives import Attend, Convolution, Gather, Map, MatMul, Reduce
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Size, Sizes, product
from lahar.graphs.steps import Step, is_view
from lahar.graphs.values import Value

ELEMENT_OPERATIONS = 32
"""About what moving one element costs, in arithmetic operations."""


def effort(step: Step) -> Size:
    """A rough count of operations, which only sets the length of segments."""
    total = step.result.count * ELEMENT_OPERATIONS
    for x in step.members:
        if isinstance(x.primitive, Reduce):
            total += x.inputs[0].count * ELEMENT_OPERATIONS
        elif isinstance(x.primitive, MatMul | Convolution | Attend | Recurrence):
            total += 2 * x.count * _depth(x)
    return total


def operations(x: Value) -> Size:
    """In theory: two for each term of a product, and one for each element that is mapped or folded."""
    match x.primitive:
        case MatMul() | Convolution():
            return 2 * x.count * _depth(x)
        case Attend():
            return 2 * x.count * _depth(x) + 5 * x.inputs[0].count
        case Recurrence():
            time, _, batch, _ = x.shape
            return 2 * time * batch * x.inputs[0].count
        case Map(function) if function not in ("cast", "reinterpret"):
            return x.count
        case Reduce():
            return x.inputs[0].count
    return 0


def traffic(step: Step, sizes: Sizes) -> int:
    """The bytes of the result and, once each, of the operands. A slice or a lookup counts only what it takes."""
    wanted = Counter({step.result: sizes(step.result.count)})
    for member in reversed(step.members):
        for position, x in enumerate(member.inputs):
            picks = is_view(member) or (isinstance(member.primitive, Gather) and position == 0)
            wanted[x] = min(wanted[x] + (wanted[member] if picks else sizes(x.count)), sizes(x.count))
    return sum(wanted[x] * x.dtype.itemsize for x in (step.result, *step.operands))


def scratch(step: Step) -> Size:
    """NumPy makes an array for each member, and for a convolution's windows. The arena leaves room for them unused."""
    total = sum(x.count * x.dtype.itemsize for x in step.members if not is_view(x))
    if step.core and isinstance(convolution := step.core.primitive, Convolution):
        batch, _, *positions = step.core.shape
        total += product([batch, *positions, convolution.groups, _depth(step.core), step.core.dtype.itemsize])
    return total


def _depth(x: Value) -> Size:
    return x.inputs[0].shape[-1] if not isinstance(x.primitive, Convolution) else product(x.inputs[1].shape[1:])
