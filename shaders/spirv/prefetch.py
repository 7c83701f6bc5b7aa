"""Keeps loads from global memory in flight while a kernel does other arithmetic.

A GPU stalls not at a load, but at the first instruction that needs its result. So whatever follows from the loads, such
as unpacking or a test for padding, is held back until the caller asks for it:

    addresses, loads  |  the caller's own arithmetic  |  what was held back

Mesa would undo that by moving each load down to its first use, which it may do if it knows that nothing writes to the
buffer. So these loads go through a view of it that is marked as aliased, and not as read-only (codegen/tensors.py).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lahar.shaders.spirv.language import Builder


@contextmanager
def prefetching(k: Builder) -> Iterator[Callable[[], None]]:
    """Gives the function that emits what was held back. Until then, no value that was loaded inside may be used.

    The code inside must only compute values: it has no branch and no store.
    """
    body, start, held = k.module.body, len(k.module.body), list[int]()
    k.prefetched = loads = set[int]()
    yield lambda: body.extend(held)
    k.prefetched = None

    # Each instruction is its length and opcode, its type, its result and then its operands.
    instructions, position = [], start
    while position < len(body):
        instructions.append(body[position : (position := position + (body[position] >> 16))])
    needed = set(loads)  # An address may itself follow from a load, as in a gather.
    for _, _, result, *operands in reversed(instructions):
        needed.update(operands if result in needed else ())
    del body[start:]
    waiting = set(loads)
    for instruction in instructions:
        if waits := not waiting.isdisjoint(instruction[3:]):
            waiting.add(instruction[2])
        (held if waits and instruction[2] not in needed else body).extend(instruction)
