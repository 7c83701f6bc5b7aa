"""A trace: the values that a stage's layers compute, and the guards that say for which feeds it holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from lahar.graphs.ir.constants import Check
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes, compile_guards, compile_shapes
from lahar.graphs.ir.layers import RESERVED
from lahar.graphs.ir.primitives import Input
from lahar.graphs.ir.sizes import Guard, Shape, Size, Sizes, Symbol, symbols
from lahar.graphs.ir.values import Value, make
from lahar.graphs.tracing.stages import Cut

RUNS = "#runs"
"""An input with no contents, whose shape is the number of runs."""

RUN_SIZES, MOST_RUN_SIZES = "#sizes", 16
"""The input that has each run's own values of the sizes in which they differ, and how many those may be."""


class NotStackable(Exception):
    """Runs of this trace cannot be stacked, and must run one at a time. The message says why."""


@dataclass(frozen=True, eq=False)
class Trace:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: tuple[Check, ...]
    guards: frozenset[Guard]
    pinned: dict[str, bytes]
    supplied: dict[str, Value]
    """The inputs that the run itself makes, such as random words. Their shapes follow from those of the others."""
    cut: Cut | None = None
    pooling: "Pooling | None" = None
    passed: dict[str, str] = field(default_factory=dict)
    """Maps each output that is a sequence or an optional on the host to the stage's input that holds it."""
    symbolic_feeds: dict[str, Shape] = field(default_factory=dict)
    """The feeds whose elements are symbols, as in `TraceState`."""
    ragged: frozenset[Symbol] = frozenset()
    """The sizes in which runs may differ and still be stacked."""
    stacking: "Stacking | None" = None

    @property
    def is_whole(self) -> bool:
        """Whether this one trace gives all of the run's outputs, with no cut and no container on the host."""
        return not (self.cut or self.passed)

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """Returns the symbols' values for these feeds, or None if the trace does not hold for them.

        For stacked runs, a pinned feed is checked in the first run, and each symbol takes its largest value among the
        runs.
        """
        for name, contents in self.pinned.items():
            if name not in feeds or not feeds[name].tobytes().startswith(contents):
                return None
        for name, shape in self.symbolic_feeds.items():
            numbers, count = feeds[name].ravel().tolist() if name in feeds else [], len(shape)
            shapes = {
                **shapes,
                RESERVED + name: tuple([max(numbers[n::count]) for n in range(min(count, len(numbers)))]),
            }
        return self._check_guards(shapes)

    def only_guards(self) -> "Trace":
        """Returns a trace with just enough for `bind`."""
        return Trace(self.inputs, {}, (), self.guards, self.pinned, {}, symbolic_feeds=self.symbolic_feeds)

    def without_values(self) -> "Trace":
        """Returns a trace with just enough for a run, which needs only the shapes and types of the outputs."""
        outputs = {name: make(Input(name), (), x.shape, x.dtype) for name, x in self.outputs.items()}
        return replace(self, outputs=outputs, checks=())

    def batch_key(self, sizes: Sizes) -> tuple[int, ...]:
        """Returns a key that is equal for runs that may be stacked."""
        return tuple([size for symbol, size in sizes.values.items() if symbol not in self._outside_the_key])

    @cached_property
    def _outside_the_key(self) -> frozenset[Symbol]:
        """The ragged symbols, and the pools' capacities. Pools may grow while a run waits, but all runs share them."""
        return self.ragged.union(*(symbols(x.shape[0]) for x in self.pooling.pools.values()) if self.pooling else ())

    @cached_property
    def _check_guards(self) -> Callable[[Shapes], Sizes | None]:
        contents = {RESERVED + name: shape for name, shape in self.symbolic_feeds.items()}
        return compile_guards({name: x.shape for name, x in self.inputs.items()} | contents, self.guards)


@dataclass(frozen=True, eq=False)
class Pooling:
    """What a run needs to know of a trace that keeps its state in pools (carry.py)."""

    pools: dict[str, Value]
    """The pools as they are before the stage. A pool that the stage writes is also its output, under the same name."""
    appends: tuple[bool, ...]
    """For each group, whether the state keeps its rows. If not, the fresh ones replace them."""
    fresh: Shape
    """For each group, how many rows have been written by the end of the stage."""
    dropped: Shape
    """For each group that appends, how many rows it has lost from its front by then, as a sliding window does."""

    @cached_property
    def counts(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """A function from one run's free sizes to `fresh` and `dropped`."""
        return compile_shapes([self.fresh, self.dropped])


@dataclass(frozen=True, eq=False)
class Stacking:
    """What a run needs to know of a trace that serves several runs (stacking.py)."""

    run_guards: Trace
    """The guards that each run must pass by itself."""
    run_sizes: tuple[Size, ...]
    """What each run's row of `RUN_SIZES` holds."""
    output_shapes: dict[str, Shape]
    """The shape of one run's part of each output, other than the pools."""

    @cached_property
    def shapes_of_run(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """A function from one run's free sizes to `run_sizes` and then each of `output_shapes`."""
        return compile_shapes([self.run_sizes, *self.output_shapes.values()])
