"""Plans for weights that do not stay on the device. Each is a tensor of the arena, with a last consumer like any other.

The steps are cut into phases. While the device runs one, the host copies in the weights of the next:

    host     | load 0 | load 1  | load 2  |
    device            | phase 0 | phase 1 | phase 2 |

So a weight is alive from the start of the phase before its own, until its last consumer.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from lahar.graphs.ir.values import Value
from lahar.scheduler.memory.store import TensorStore
from lahar.scheduler.planning.arena import Lifetime
from lahar.scheduler.planning.schedule import Schedule


def with_streamed(schedule: Schedule, sizes: Mapping[Value, int], window: int) -> Schedule:
    """Returns the schedule cut into phases, for streaming the weights whose bytes are in `sizes`.

    A phase takes up to `window` bytes of weights, or one step's weights if those are more.
    """
    phases = list(_phases(schedule, sizes, window))
    starts = [0, *(start for start, _ in phases)]
    firsts = {weight: starts[number] for number, (_, weights) in enumerate(phases) for weight in weights}

    store: TensorStore[Value] = TensorStore()
    for step in schedule.steps:
        store.hold(step, [x for x in step.operands if x in sizes])
    disposed = [tuple(store.dispose_after(step)) for step in schedule.steps]
    lifetimes = {x: Lifetime(firsts[x], place) for place, weights in enumerate(disposed) for x in weights}
    return replace(
        schedule,
        queues=(0,) * len(schedule.steps),
        disposed=tuple(a + b for a, b in zip(schedule.disposed, disposed, strict=True)),
        lifetimes=schedule.lifetimes | lifetimes,
        streamed=tuple((start, tuple(weights)) for start, weights in phases),
    )


def _phases(schedule: Schedule, sizes: Mapping[Value, int], window: int) -> Iterator[tuple[int, Collection[Value]]]:
    start, taken, weights, unread = 0, 0, list[Value](), set(sizes)
    for place, step in enumerate(schedule.steps):
        new = [x for x in step.operands if x in unread]
        unread.difference_update(new)
        if new and taken and taken + sum(sizes[x] for x in new) > window:
            yield start, weights
            start, taken, weights = place, 0, []
        weights += new
        taken += sum(sizes[x] for x in new)
    yield start, weights
