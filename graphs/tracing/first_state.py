"""Works out what a state starts as, and how it grows, from the feeds of its first run.

Exporters leave even the size of a head free. So an axis that no name ties to a feed is first tried as empty. Where a
layer then compares it with some other size, that size is tried next.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import InputError, LaharError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.ir.primitives import recording_reads
from lahar.graphs.ir.sizes import Guard, Size, Symbol, recording_guards, symbols, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.carry import Carried, Carry, may_be_omitted
from lahar.graphs.tracing.pooling import appended
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import free_axes, trace_once
from lahar.graphs.tracing.traces import Trace

MOST_TRIALS = 16

Pairs = tuple[tuple[str, str], ...]
"""Each carried output, with the input that it becomes."""

Groups = tuple[tuple[tuple[str, str, int | None], ...], ...]
"""For each group of tensors that grow alike, their outputs, inputs and growing axes."""


class FirstState(NamedTuple):
    """What was learnt. It serves any first run that passes the guards."""

    guards: Trace
    demanded: dict[Hashable, int]
    """The sizes of the axes that only the graph could tell."""
    groups: Groups
    """The tensors that can be pooled."""

    def shapes(self, stage: Stage, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array]) -> Shapes | None:
        """Of all the inputs, or None if this does not hold for these feeds."""
        shapes = _filled(stage, pairs, given, self.demanded)[0]
        return shapes if self.guards.bind(shapes, feeds) else None

    def carry(self, shapes: Shapes) -> Carry:
        def carried(output: str, name: str, axis: int | None) -> Carried:
            row = tuple(size for place, size in enumerate(shapes[name]) if place != axis)
            return Carried(output, name, self.guards.inputs[name].dtype, axis, row, may_be_omitted(output, shapes))

        return tuple(tuple(carried(*tensor) for tensor in group) for group in self.groups)


@collecting_seldom()
def first_state(
    graph: LayerGraph, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array], target: Target
) -> FirstState:
    """`given` has the shapes of the feeds, and of the part of the state that the caller has set."""
    stage, trials, failure = Stage.of(graph), [dict[Hashable, int]()], None
    for demanded in trials:
        shapes, unknown = _filled(stage, pairs, given, demanded)
        free = free_axes(stage, shapes)
        doubtful = {free[place]: key for place, key in unknown.items() if key not in demanded}
        with recording_guards() as guards, recording_reads():
            try:
                traced = trace_once(stage, free, shapes, feeds, {}, target, guards, pooled=True)
            except InputError as error:
                failure, culprits = failure or error, list(_sizes_that_satisfy(guards[-8:], doubtful))
            else:
                if not (stuck := _never_growing(traced, pairs, doubtful)):
                    groups = _declared_groups(graph, pairs, shapes) if traced.cut else _groups(traced, pairs)
                    return FirstState(traced.only_guards(), demanded, groups)
                name, axis = next(place for place, symbol in free.items() if symbol in stuck)
                failure, culprits = _cannot_tell(stage, name, axis), list(_sizes_that_satisfy(guards, stuck))
        trials += [demanded | {key: size} for key, size in dict.fromkeys(culprits)][: MOST_TRIALS - len(trials)]
    assert isinstance(failure, LaharError)
    raise failure


def _filled(
    stage: Stage, pairs: Pairs, given: Shapes, demanded: Mapping[Hashable, int]
) -> tuple[Shapes, dict[tuple[str, int], Hashable]]:
    """The shapes of all the inputs, and a key for each axis that nothing given could tell. Like axes share theirs."""
    named: dict[Hashable, int] = {
        label: size
        for name, shape in given.items()
        for label, size in zip(stage.inputs[name].shape or (), shape, strict=False)
        if isinstance(label, str)
    }
    shapes, unknown = dict(given), dict[tuple[str, int], Hashable]()
    for name in (name for _, name in pairs if name not in given):
        if (declared := stage.inputs[name].shape) is None:
            raise _cannot_tell(stage, name, None)
        keys = {axis: label or (axis, declared) for axis, label in enumerate(declared) if not isinstance(label, int)}
        unknown |= {(name, axis): key for axis, key in keys.items() if key not in named}
        sizes = {**demanded, **named}
        shapes[name] = tuple(x if isinstance(x, int) else sizes.get(keys[axis], 0) for axis, x in enumerate(declared))
    return shapes, unknown


def _sizes_that_satisfy(guards: Iterable[Guard], doubtful: Mapping[Symbol, Hashable]) -> Iterable[tuple[Hashable, int]]:
    """For each comparison that failed on one doubtful axis, the size that would have made it hold."""
    for size, exact, answer in guards:
        if exact and not answer and len(involved := symbols(size) & doubtful.keys()) == 1:
            (symbol,) = involved
            factor = size.terms.get((symbol,))
            if factor and -traced_value(size) % factor == 0 and (wanted := -traced_value(size) // factor) > 0:
                yield doubtful[symbol], wanted


def _never_growing(trace: Trace, pairs: Pairs, doubtful: Mapping[Symbol, Hashable]) -> dict[Symbol, Hashable]:
    """The doubtful axes that would stay empty for ever. What lies past a cut cannot be seen."""
    stuck = {}
    for output, name in () if trace.cut else pairs:
        for before, after in zip(trace.inputs[name].shape, trace.outputs[output].shape, strict=False):
            if not isinstance(before, int) and before.symbol in doubtful and before == after:
                stuck[before.symbol] = doubtful[before.symbol]
    return stuck


def _groups(trace: Trace, pairs: Pairs) -> Groups:
    groups = defaultdict[Hashable, list[tuple[str, str, int | None]]](list)
    for output, name in pairs:
        past, present = trace.inputs[name], trace.outputs[output]
        sizes = list(zip(past.shape, present.shape, strict=False))
        axes = [axis for axis, (before, after) in enumerate(sizes) if _grows(before, after)]
        misfits = past.rank != present.rank or past.dtype != present.dtype
        if len(axes) > 1 or misfits or any(isinstance(past.shape[axis], int) for axis in axes):
            continue
        axis = axes[0] if axes else None
        groups[None if axis is None else sizes[axis], appended(past, present, axis) is None].append(
            (output, name, axis)
        )
    return tuple(map(tuple, groups.values()))


def _grows(before: Size, after: Size) -> bool:
    """Whether a carried axis changes its length in this run, or may in another, as a window that is full now does."""
    return bool(traced_value(before - after)) or (before != after and not symbols(before).isdisjoint(symbols(after)))


def _declared_groups(graph: LayerGraph, pairs: Pairs, shapes: Shapes) -> Groups:
    """For a graph in stages, whose outputs no trace shows yet. A wrong guess is found out, and costs only the pools."""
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


def growing_axes(graph: LayerGraph, pairs: Pairs, shapes: Shapes) -> dict[str, list[int]]:
    """The axes on which each carried input that has a shape is likeliest to grow, going by the graph's declarations.

    They are the free axes that no feed sets. Those that the output names otherwise come first, and then the empty ones.
    """
    carried = {name for _, name in pairs}
    fed = {label for name, x in graph.inputs.items() if name not in carried for label in x.shape or () if label}
    free, renamed = {}, {}
    for output, name in pairs:
        before, after = (
            graph.inputs[name].shape or [None] * len(shapes.get(name, ())),
            graph.outputs[output].shape or (),
        )
        free[name] = [axis for axis, label in enumerate(before) if not isinstance(label, int) and label not in fed]
        renamed[name] = [axis for axis in free[name] if not before[axis] or before[axis] not in after]
    likely = renamed if any(renamed.values()) else free
    return {name: [x for x in axes if not shapes[name][x]] or axes for name, axes in likely.items() if name in shapes}


def _cannot_tell(stage: Stage, name: str, axis: int | None) -> InputError:
    dtype, declared = stage.inputs[name]
    what = "the shape" if declared is None or axis is None else f"axis {axis}, {declared[axis] or 'unnamed'},"
    sizes = ", ".join(str(size) if isinstance(size, int) else "..." for size in declared or [None])
    return InputError(
        f"{what} of the carried input {name!r} cannot be told from the feeds or the graph. "
        f"Give its first value, as in state(initial={{{name!r}: np.zeros(({sizes}), {str(dtype)!r})}})."
    )
