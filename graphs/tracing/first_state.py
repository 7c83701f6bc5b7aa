"""Works out what a state starts as, and how it grows, from the feeds of its first run.

Exporters leave even the size of a head free. So an axis that no name ties to a feed is first tried as empty. Where a
layer then compares it with some other size, that size is tried next.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import InputError, LaharError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.sizes import Guard, Size, Symbol, recording_guards, symbols, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.carry import Carried, Carry
from lahar.graphs.tracing.pooling import appended
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import free_axes, trace_once
from lahar.graphs.tracing.traces import Trace

MOST_TRIALS = 16

Pairs = tuple[tuple[str, str], ...]
"""Each carried output, with the input that it becomes."""


class FirstState(NamedTuple):
    """What was learnt. It serves any first run that passes the guards."""

    guards: Trace
    demanded: dict[Hashable, int]
    """The sizes of the axes that only the graph could tell."""
    groups: tuple[tuple[tuple[str, str, int | None], ...], ...] | None
    """Each group's outputs, inputs and growing axes, or None if the state cannot be pooled."""

    def shapes(self, stage: Stage, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array]) -> Shapes | None:
        """Of all the inputs, or None if this does not hold for these feeds."""
        shapes = _filled(stage, pairs, given, self.demanded)[0]
        return shapes if self.guards.bind(shapes, feeds) else None

    def carry(self, shapes: Shapes) -> Carry | None:
        inputs = self.guards.inputs
        if self.groups is None:
            return None
        return Carry(
            tuple(
                tuple(Carried.of(y, x, inputs[x].dtype, axis, shapes[x]) for y, x, axis in group)
                for group in self.groups
            )
        )


@collecting_seldom()
def first_state(stage: Stage, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array], target: Target) -> FirstState:
    """`given` has the shapes of the feeds, and of the part of the state that the caller has set."""
    trials, failure = [dict[Hashable, int]()], None
    for demanded in trials:
        shapes, unknown = _filled(stage, pairs, given, demanded)
        free = free_axes(stage, shapes)
        doubtful = {free[place]: key for place, key in unknown.items() if key not in demanded}
        with recording_guards() as guards:
            try:
                traced = trace_once(stage, free, shapes, feeds, {}, target, guards, pooled=True)
            except InputError as error:
                failure, culprits = failure or error, list(_wishes(guards[-8:], doubtful))
            else:
                if not (stuck := _never_growing(traced, pairs, doubtful)):
                    return FirstState(traced.only_guards(), demanded, _groups(traced, pairs))
                name, axis = next(place for place, symbol in free.items() if symbol in stuck)
                failure, culprits = _cannot_tell(stage, name, axis), list(_wishes(guards, stuck))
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


def _wishes(guards: Iterable[Guard], doubtful: Mapping[Symbol, Hashable]) -> Iterable[tuple[Hashable, int]]:
    """For each comparison that failed on one doubtful axis, the size that would have made it hold."""
    for size, exact, answer in guards:
        if exact and not answer and len(involved := symbols(size) & doubtful.keys()) == 1:
            (symbol,) = involved
            factor = size.terms.get((symbol,))
            if factor and -traced_value(size) % factor == 0 and (wish := -traced_value(size) // factor) > 0:
                yield doubtful[symbol], wish


def _never_growing(trace: Trace, pairs: Pairs, doubtful: Mapping[Symbol, Hashable]) -> dict[Symbol, Hashable]:
    """The doubtful axes that would stay empty for ever. What lies past a cut cannot be seen."""
    stuck = {}
    for output, name in () if trace.cut else pairs:
        for before, after in zip(trace.inputs[name].shape, trace.outputs[output].shape, strict=False):
            if not isinstance(before, int) and before.symbol in doubtful and before == after:
                stuck[before.symbol] = doubtful[before.symbol]
    return stuck


def _groups(trace: Trace, pairs: Pairs) -> tuple[tuple[tuple[str, str, int | None], ...], ...] | None:
    if trace.cut:
        return None
    groups: dict[Hashable, list[tuple[str, str, int | None]]] = {}
    for output, name in pairs:
        past, present = trace.inputs[name], trace.outputs[output]
        sizes = list(zip(past.shape, present.shape, strict=False))
        axes = [axis for axis, (before, after) in enumerate(sizes) if _grows(before, after)]
        if len(axes) > 1 or past.rank != present.rank or past.dtype != present.dtype:
            return None
        axis = axes[0] if axes else None
        key = None if axis is None else sizes[axis], appended(past, present, axis) is None
        groups.setdefault(key, []).append((output, name, axis))
    return tuple(map(tuple, groups.values()))


def _grows(before: Size, after: Size) -> bool:
    """Whether a carried axis changes its length in this run, or may in another, as a window that is full now does."""
    return bool(traced_value(before - after)) or (before != after and not symbols(before).isdisjoint(symbols(after)))


def _cannot_tell(stage: Stage, name: str, axis: int | None) -> InputError:
    dtype, declared = stage.inputs[name]
    what = "the shape" if declared is None or axis is None else f"axis {axis}, {declared[axis] or 'unnamed'},"
    sizes = ", ".join(str(size) if isinstance(size, int) else "..." for size in declared or [None])
    return InputError(
        f"{what} of the carried input {name!r} cannot be told from the feeds or the graph. "
        f"Give its first value, as in state(initial={{{name!r}: np.zeros(({sizes}), {str(dtype)!r})}})."
    )
