"""The members of a batch that take a stage together, stacked along a new first axis (tracing/stacking.py).

A stack has the values of all its members, each padded to the largest, and remembers every member's own shapes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.values import evaluate
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import MOST_RUN_SIZES, RUNS, Trace
from lahar.scheduler.runtime.feeds import Data, Feeds, Outputs


class CannotShareBatch(Exception):
    """No single trace holds for all the members of a batch, though one may hold for some of them."""


@dataclass
class Stack:
    """Members that are about to run one stage together."""

    stage: Stage
    """The stage that the members run next."""
    shapes: dict[int, Shapes]
    """The shapes of each member's own inputs, by the member's number in the batch.

    A *measure* is an integer input that a stage takes as sizes. So its entry here is its elements, and not its shape.
    """
    values: dict[str, Data]
    """The stacked inputs, except for the measures."""

    @classmethod
    def of(cls, stage: Stage, members: Sequence[Feeds]) -> Stack:
        arrays = {name: padded([x.arrays[name] for x in members], 0) for name in members[0].arrays}
        return cls(stage.as_stacked, dict(enumerate(x.shapes for x in members)), dict(arrays))

    def feeds(self) -> Feeds:
        measures = {name: np.array(self.largest(name), np.int64) for name in self.stage.size_inputs}
        feeds = Feeds.for_stage(self.stage, self.values | measures)
        feeds.shapes[RUNS] = (len(self.shapes),)
        return feeds

    def largest(self, name: str) -> tuple[int, ...]:
        """Returns the shape to which the members' values of this input are padded."""
        return _largest(shapes[name] for shapes in self.shapes.values())

    def sizes(self, trace: Trace, arrays: Mapping[str, Array]) -> dict[int, Sizes]:
        """Returns each member's own sizes in a stacked trace. Raises CannotShareBatch if the trace misses a member."""
        assert trace.stacking
        each, found = trace.stacking.run_guards, {}
        for row, (member, shapes) in enumerate(self.shapes.items()):
            if not (sizes := each.bind(shapes, {x: arrays[x][row, ...] for x in (*each.pinned, *each.symbolic_feeds)})):
                raise CannotShareBatch
            found[member] = sizes
        if len(set(map(trace.batch_key, found.values()))) > 1:
            raise CannotShareBatch
        return found

    def parts(self, trace: Trace, sizes: Mapping[int, Sizes], values: Mapping[str, Data]) -> list[Stack]:
        """Splits the members after a cut, into one stack for each value that the deciding numbers took.

        `values` are those that cross the cut. Each new stack still has the rows of all the members.
        """
        cut = trace.cut
        assert cut
        rest, parts = cut.rest, defaultdict[tuple[bytes, ...], dict[int, Shapes]](dict)
        for row, (member, before) in enumerate(self.shapes.items()):
            deciding = {name: np.asarray(values[name])[row, ...] for name in sorted(cut.read_back)}
            measures = {name: evaluate(x, sizes[member]) for name, x in cut.size_values.items()} | deciding
            parts[tuple(x.tobytes() for x in deciding.values())][member] = {
                **_output_shapes(trace, sizes[member]),
                **{name: before[old] for name, old in cut.passed.items()},
                **{name: tuple(measures[name].ravel().tolist()) for name in rest.size_inputs},
            }
        inputs = {name: values[name] for name in rest.inputs if name not in rest.size_inputs}
        return [Stack(rest, shapes, dict(inputs)) for shapes in parts.values()]


def run_sizes(trace: Trace, sizes: Sizes) -> Array:
    """Returns one member's row of the input that tells a stacked stage each member's own sizes."""
    assert trace.stacking
    own = trace.stacking.shapes_of_run(sizes.values)[0]
    return np.array([*own, *[0] * (MOST_RUN_SIZES - len(own))], np.int64)


def unstacked(trace: Trace, sizes: Mapping[int, Sizes], outputs: Outputs) -> dict[int, Outputs]:
    """Returns each member's own outputs. They are copies, so that keeping one does not keep the whole batch."""
    return {
        member: {name: corner(outputs[name][row, ...], shape).copy() for name, shape in shapes.items()}
        for row, (member, own) in enumerate(sizes.items())
        for shapes in [_output_shapes(trace, own)]
    }


def padded(arrays: Sequence[Array], fill: int, shape: tuple[int, ...] | None = None) -> Array:
    """Stacks arrays along a new first axis. Each is padded at its ends, by default to the size of the largest."""
    stack = np.full(shape or (len(arrays), *_largest(x.shape for x in arrays)), fill, arrays[0].dtype)
    for row, x in enumerate(arrays):
        corner(stack[row, ...], x.shape)[...] = x
    return stack


def corner(array: Array, shape: tuple[int, ...]) -> Array:
    """Returns a view of an array's first elements along each axis."""
    return array[tuple(map(slice, shape))] if shape else array


def _output_shapes(trace: Trace, sizes: Sizes) -> Shapes:
    assert trace.stacking
    return dict(zip(trace.stacking.output_shapes, trace.stacking.shapes_of_run(sizes.values)[1:], strict=True))


def _largest(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))
