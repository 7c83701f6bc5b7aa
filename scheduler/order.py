"""The order of a program's steps, the queue that takes each, and so how long each tensor lives."""

import heapq
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import networkx as nx

from lahar.graphs.program import Program
from lahar.graphs.sizes import traced_value
from lahar.graphs.steps import Step
from lahar.graphs.values import Value
from lahar.scheduler.arena import Lifetime
from lahar.scheduler.store import TensorStore


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    queues: tuple[int, ...]
    disposed: tuple[tuple[Value, ...], ...]
    lifetimes: dict[Value, Lifetime]
    """Of the inputs and of every step's result."""


def schedule(program: Program, queues: int) -> Schedule:
    dag: nx.DiGraph[Step] = nx.DiGraph()
    producers = {step.result: step for step in program.steps}
    dag.add_nodes_from(program.steps)
    dag.add_edges_from((producers[x], step) for step in program.steps for x in step.operands if x in producers)
    steps = _thrifty_order(dag, program)

    store: TensorStore[Value] = TensorStore()
    store.hold("caller", program.results)
    for step in steps:
        store.hold(step, [step.result, *(x for x in step.operands if not x.folded)])
    firsts = dict.fromkeys(store.alive, 0) | {step.result: place for place, step in enumerate(steps)}
    disposed = tuple(tuple(store.dispose_after_layer(step)) for step in steps)

    # Branches that run side by side must not share memory, or they would wait for one another.
    ends = _joins(dag, steps) if queues > 1 else range(len(steps))
    lasts = {value: ends[place] for place, values in enumerate(disposed) for value in values}
    lifetimes = {value: Lifetime(first, lasts.get(value, len(steps))) for value, first in firsts.items()}
    return Schedule(tuple(steps), _assign(dag, steps, queues), disposed, lifetimes)


def _thrifty_order(dag: "nx.DiGraph[Step]", program: Program) -> list[Step]:
    """A topological order. Of the ready steps, one that frees more than it takes goes first; else go depth first."""
    size = {x: traced_value(layout.count) * x.dtype.itemsize for x, layout in program.layouts.items()}
    steps, kept = program.steps, set(program.results)
    places = {step: place for place, step in enumerate(steps)}
    readers: dict[Value, set[Step]] = {x: set() for x in size if not x.folded and x not in kept}
    for step in steps:
        for x in readers.keys() & step.operands:
            readers[x].add(step)
    blocked = dict(dag.in_degree)
    ready: list[tuple[bool, int]] = []
    order: dict[Step, None] = {}

    def offer(step: Step) -> None:
        if not blocked[step]:
            freed = sum(size[x] for x in step.operands if len(readers.get(x, ())) == 1)
            heapq.heappush(ready, (size[step.result] >= freed, places[step]))

    for step in steps:
        offer(step)
    while ready:
        if (step := steps[heapq.heappop(ready)[1]]) in order:
            continue
        order[step] = None
        for x in readers.keys() & step.operands:
            readers[x].remove(step)
            if len(readers[x]) == 1:
                offer(*readers[x])
        for successor in dag.successors(step):
            blocked[successor] -= 1
            offer(successor)
    return list(order)


def _assign(dag: "nx.DiGraph[Step]", steps: list[Step], queues: int) -> tuple[int, ...]:
    """A step stays on the queue of an input that nothing has followed yet. A new branch takes the idlest queue."""
    assigned: dict[Step, int] = {}
    followed: set[Step] = set()
    load: Counter[int] = Counter()
    for step in steps:
        before = next((other for other in dag.predecessors(step) if other not in followed), None)
        busy = {assigned[other] for other in dag.predecessors(step)}
        assigned[step] = assigned[before] if before else min(range(queues), key=lambda q: (q in busy, load[q]))
        followed.update([before] if before else [])
        load[assigned[step]] += 1
    return tuple(assigned.values())


def _joins(dag: "nx.DiGraph[Step]", steps: list[Step]) -> list[int]:
    """For each place, the next one whose step follows from all the steps before it."""
    places = {step: place for place, step in enumerate(steps)}
    soonest = [min((places[after] for after in dag.successors(step)), default=len(steps)) for step in steps]
    pending = [0, *accumulate(soonest, max)]
    joins = [len(steps)] * (len(steps) + 1)
    for place in reversed(range(len(steps))):
        joins[place] = place if pending[place] <= place else joins[place + 1]
    return joins
