"""Works out what a state starts as, and how it grows, from the feeds of its first run.

Exporters leave even the size of a head free. So an axis that no name ties to a feed is first tried as empty. Where a
layer then compares it with some other size, that size is tried next.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import InputError, LaharError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.ir.primitives import hiding_parameters
from lahar.graphs.ir.sizes import Guard, Size, Symbol, recording_guards, symbols, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.first_state import FirstState, Groups, Pairs, cannot_tell, filled_shapes, growing_axes
from lahar.graphs.tracing.free_axes import free_axes
from lahar.graphs.tracing.pooled_state import appended
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace_once
from lahar.graphs.tracing.traces import Trace

MOST_TRIALS = 16


@collecting_seldom()
def first_state(
    graph: LayerGraph, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array], target: Target
) -> FirstState:
    """Traces the graph with one guess after another at the state's shapes, until one works.

    `given` has the shapes of the feeds, and of the part of the state that the caller has set.
    """
    stage, trials, failure = Stage.of(graph), [dict[Hashable, int]()], None
    for inferred in trials:
        shapes, unknown = filled_shapes(stage, pairs, given, inferred)
        free = free_axes(stage, shapes)
        guessed = {free[place]: key for place, key in unknown.items() if key not in inferred}
        with recording_guards() as guards, hiding_parameters():
            try:
                traced = trace_once(stage, free, shapes, feeds, {}, target, guards, pooled=True)
            except InputError as error:
                failure, suggestions = failure or error, list(_sizes_that_satisfy(guards[-8:], guessed))
            else:
                if not (stuck := _never_growing(traced, pairs, guessed)):
                    groups = _declared_groups(graph, pairs, shapes) if traced.cut else _groups(traced, pairs)
                    return FirstState(traced.only_guards(), inferred, groups)
                name, axis = next(place for place, symbol in free.items() if symbol in stuck)
                failure, suggestions = cannot_tell(stage, name, axis), list(_sizes_that_satisfy(guards, stuck))
        trials += [inferred | {key: size} for key, size in dict.fromkeys(suggestions)][: MOST_TRIALS - len(trials)]
    assert isinstance(failure, LaharError)
    raise failure


def _sizes_that_satisfy(guards: Iterable[Guard], guessed: Mapping[Symbol, Hashable]) -> Iterable[tuple[Hashable, int]]:
    """For each equality that failed on one guessed axis, yields the axis's key and the size that would satisfy it."""
    for size, exact, answer in guards:
        if exact and not answer and len(involved := symbols(size) & guessed.keys()) == 1:
            (symbol,) = involved
            factor = size.terms.get((symbol,))
            if factor and -traced_value(size) % factor == 0 and (wanted := -traced_value(size) // factor) > 0:
                yield guessed[symbol], wanted


def _never_growing(trace: Trace, pairs: Pairs, guessed: Mapping[Symbol, Hashable]) -> dict[Symbol, Hashable]:
    """Returns the guessed axes that would stay empty for ever. A trace that ends in a cut shows none."""
    stuck = {}
    for output, name in () if trace.cut else pairs:
        for before, after in zip(trace.inputs[name].shape, trace.outputs[output].shape, strict=False):
            if not isinstance(before, int) and before.symbol in guessed and before == after:
                stuck[before.symbol] = guessed[before.symbol]
    return stuck


def _groups(trace: Trace, pairs: Pairs) -> Groups:
    """Groups the carried tensors by how they grow in this trace. A tensor that cannot be pooled is left out."""
    groups = defaultdict[Hashable, list[tuple[str, str, int | None]]](list)
    for output, name in pairs:
        past, present = trace.inputs[name], trace.outputs[output]
        sizes = list(zip(past.shape, present.shape, strict=False))
        axes = [axis for axis, (before, after) in enumerate(sizes) if _grows(before, after)]
        misfits = past.rank != present.rank or past.dtype != present.dtype
        if len(axes) > 1 or misfits or any(isinstance(past.shape[axis], int) for axis in axes):
            continue
        axis = axes[0] if axes else None
        growth, is_rewritten = None if axis is None else sizes[axis], appended(past, present, axis) is None
        groups[growth, is_rewritten].append((output, name, axis))
    return tuple(map(tuple, groups.values()))


def _grows(before: Size, after: Size) -> bool:
    """Whether a carried axis changes its length in this run, or may in another, as a window that is full now does."""
    return bool(traced_value(before - after)) or (before != after and not symbols(before).isdisjoint(symbols(after)))


def _declared_groups(graph: LayerGraph, pairs: Pairs, shapes: Shapes) -> Groups:
    """Guesses the groups from declared shapes, for a graph in stages, whose outputs no trace shows yet.

    A wrong guess is found out later, and only means that the state is not pooled.
    """
    groups = defaultdict[Hashable, list[tuple[str, str, int | None]]](list)
    axes = growing_axes(graph, pairs, shapes)
    for output, name in pairs:
        match axes[name]:
            case []:
                groups[name].append((output, name, None))
            case [axis]:
                label = declared[axis] if (declared := graph.inputs[name].shape) else None
                groups[label, shapes[name][axis]].append((output, name, axis))
    return tuple(map(tuple, groups.values()))
