"""The order of a program's steps, the queue that takes each, and so how long each tensor lives."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from lahar.graphs.ir.sizes import traced_value
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.program import Program
from lahar.scheduler.memory.store import TensorStore
from lahar.scheduler.planning.arena import Lifetime
from lahar.scheduler.planning.schedule import Schedule


class _Dag:
    """The steps whose results each step reads, and the steps that read its own."""

    def __init__(self, steps: Sequence[Step]) -> None:
        producers = {x: step for step in steps for x in step.results}
        self.predecessors = {
            step: list(dict.fromkeys(producers[x] for x in step.operands if x in producers)) for step in steps
        }
        self.successors: dict[Step, list[Step]] = {step: [] for step in steps}
        for step in steps:
            for predecessor in self.predecessors[step]:
                self.successors[predecessor].append(step)


def schedule(program: Program, queues: int) -> Schedule:
    """Orders a program's steps, spreads them over `queues`, and finds lifetimes and the steps that work in place."""
    dag = _Dag(program.steps)
    steps = _memory_saving_order(dag, program)

    store: TensorStore[Value] = TensorStore()
    store.hold("caller", program.results)
    for step in steps:
        store.hold(step, [x for x in step.tensors if not x.folded])
    firsts = dict.fromkeys(store.alive, 0) | {x: place for place, step in enumerate(steps) for x in step.results}
    chains: dict[Value, tuple[Value, ...]] = {}  # By their last values.
    disposed = []
    for step in steps:
        for new, old in step.overwrites.items():
            if store.is_last_holder(step, old) and _reads_once(step, old):
                chains[new] = (*chains.pop(old, (old,)), new)
        disposed.append(tuple(store.dispose_after(step)))

    # Branches that run side by side must not share memory, or they would wait for one another.
    ends = _joins(dag, steps) if queues > 1 else range(len(steps))
    lasts = {value: ends[place] for place, values in enumerate(disposed) for value in values}
    lifetimes = {value: Lifetime(first, lasts.get(value, len(steps))) for value, first in firsts.items()}
    return Schedule(tuple(steps), _assign(dag, steps, queues), tuple(disposed), lifetimes, tuple(chains.values()))


def _reads_once(step: Step, operand: Value) -> bool:
    """Whether a step reads an operand only once. If it also takes its updates from it, it cannot work in place."""
    return sum(member.inputs.count(operand) for member in step.members) == 1


def _memory_saving_order(dag: _Dag, program: Program) -> list[Step]:
    """Returns a topological order that is depth first, with two exceptions among the steps that are ready.

    A step that frees more than it takes goes first. A step that could work in place goes after its operand's other
    readers.
    """
    size = {x: traced_value(layout.count) * x.dtype.itemsize for x, layout in program.layouts.items()}
    steps, kept = program.steps, set(program.results)
    places = {step: place for place, step in enumerate(steps)}
    readers: dict[Value, set[Step]] = {x: set() for x in size if not x.folded and x not in kept}
    for step in steps:
        for x in readers.keys() & step.operands:
            readers[x].add(step)
    blocked = {step: len(dag.predecessors[step]) for step in steps}
    ready: list[tuple[bool, bool, int]] = []
    order: dict[Step, None] = {}

    def offer(step: Step) -> None:
        if not blocked[step]:
            freed = sum(size[x] for x in step.operands if len(readers.get(x, ())) == 1)
            would_copy = any(len(readers.get(old, ())) > 1 for old in step.overwrites.values())
            heapq.heappush(ready, (would_copy, sum(size[x] for x in step.results) >= freed, places[step]))

    for step in steps:
        offer(step)
    while ready:
        if (step := steps[heapq.heappop(ready)[-1]]) in order:
            continue
        order[step] = None
        for x in readers.keys() & step.operands:
            readers[x].remove(step)
            if len(readers[x]) == 1:
                offer(*readers[x])
        for successor in dag.successors[step]:
            blocked[successor] -= 1
            offer(successor)
    return list(order)


def _assign(dag: _Dag, steps: list[Step], queues: int) -> tuple[int, ...]:
    """Returns each step's queue: that of an input which no step has followed yet, or else the idlest one."""
    assigned: dict[Step, int] = {}
    followed: set[Step] = set()
    load: Counter[int] = Counter()
    for step in steps:
        before = next((other for other in dag.predecessors[step] if other not in followed), None)
        busy = {assigned[other] for other in dag.predecessors[step]}
        assigned[step] = assigned[before] if before else min(range(queues), key=lambda q: (q in busy, load[q]))
        followed.update([before] if before else [])
        load[assigned[step]] += 1
    return tuple(assigned.values())


def _joins(dag: _Dag, steps: list[Step]) -> list[int]:
    """Returns for each position the next one at which all branches have joined: its step depends on all before it."""
    places = {step: place for place, step in enumerate(steps)}
    soonest = [min((places[after] for after in dag.successors[step]), default=len(steps)) for step in steps]
    pending = [0, *accumulate(soonest, max)]
    joins = [len(steps)] * (len(steps) + 1)
    for place in reversed(range(len(steps))):
        joins[place] = place if pending[place] <= place else joins[place + 1]
    return joins
