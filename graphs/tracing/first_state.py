"""What a state starts as, and how it grows, as plain data. state_probe.py works these out."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.tracing.carry import Carried, Carry, may_be_omitted
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import Trace

Pairs = tuple[tuple[str, str], ...]
"""Each carried output, with the input that it becomes."""

Groups = tuple[tuple[tuple[str, str, int | None], ...], ...]
"""For each group of tensors that grow alike, their outputs, inputs and growing axes."""


class FirstState(NamedTuple):
    """What probing a graph found out about its state. It serves any first run that passes the guards."""

    guards: Trace
    inferred: dict[Hashable, int]
    """The sizes of the axes that no feed sets, and that the graph's layers turned out to demand."""
    groups: Groups
    """The tensors that can be pooled."""

    def shapes(self, stage: Stage, pairs: Pairs, given: Shapes, feeds: Mapping[str, Array]) -> Shapes | None:
        """Returns the shapes of all the inputs, or None if these feeds do not pass the guards."""
        shapes = filled_shapes(stage, pairs, given, self.inferred)[0]
        return shapes if self.guards.bind(shapes, feeds) else None

    def carry(self, shapes: Shapes) -> Carry:
        def carried(output: str, name: str, axis: int | None) -> Carried:
            row = tuple(size for place, size in enumerate(shapes[name]) if place != axis)
            return Carried(output, name, self.guards.inputs[name].dtype, axis, row, may_be_omitted(output, shapes))

        return tuple(tuple(carried(*tensor) for tensor in group) for group in self.groups)


def filled_shapes(
    stage: Stage, pairs: Pairs, given: Shapes, inferred: Mapping[Hashable, int]
) -> tuple[Shapes, dict[tuple[str, int], Hashable]]:
    """Completes the given shapes with those of the carried inputs, whose unknown axes are empty unless `inferred`.

    Also returns a key for each axis that no given shape sets. Axes that must be alike share their key.
    """
    named: dict[Hashable, int] = {
        label: size
        for name, shape in given.items()
        for label, size in zip(stage.inputs[name].shape or (), shape, strict=False)
        if isinstance(label, str)
    }
    shapes, unknown = dict(given), dict[tuple[str, int], Hashable]()
    for name in (name for _, name in pairs if name not in given):
        if (declared := stage.inputs[name].shape) is None:
            raise cannot_tell(stage, name, None)
        keys = {axis: label or (axis, declared) for axis, label in enumerate(declared) if not isinstance(label, int)}
        unknown |= {(name, axis): key for axis, key in keys.items() if key not in named}
        sizes = {**inferred, **named}
        shapes[name] = tuple(x if isinstance(x, int) else sizes.get(keys[axis], 0) for axis, x in enumerate(declared))
    return shapes, unknown


def growing_axes(graph: LayerGraph, pairs: Pairs, shapes: Shapes) -> dict[str, list[int]]:
    """Returns the axes on which each carried input is likeliest to grow, going by the graph's declarations.

    The candidates are the free axes that no feed sets. Axes that have another name in the output are preferred, and
    then axes that are empty now.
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


def cannot_tell(stage: Stage, name: str, axis: int | None) -> InputError:
    dtype, declared = stage.inputs[name]
    what = "the shape" if declared is None or axis is None else f"axis {axis}, {declared[axis] or 'unnamed'},"
    sizes = ", ".join(str(size) if isinstance(size, int) else "..." for size in declared or [None])
    return InputError(
        f"{what} of the carried input {name!r} cannot be told from the feeds or the graph. "
        f"Give its first value, as in state(initial={{{name!r}: np.zeros(({sizes}), {str(dtype)!r})}})."
    )
