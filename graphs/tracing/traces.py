"""A trace: the values that a stage's layers come to, and the feeds for which that holds."""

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
    """Runs of this trace have to take turns. The message says why."""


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
    """The outputs that are sequences or optionals on the host, and the stage's inputs that they are."""
    symbolic_feeds: dict[str, Shape] = field(default_factory=dict)
    """The feeds whose elements are symbols, as in `TraceState`."""
    ragged: frozenset[Symbol] = frozenset()
    """The sizes in which runs may differ and still be stacked."""
    stacking: "Stacking | None" = None

    @property
    def is_whole(self) -> bool:
        """Whether its own outputs are all that the run gives."""
        return not (self.cut or self.passed)

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """The sizes for other feeds, or None if this trace does not hold for them.

        Of stacked runs, the first speaks for the pinned feeds, and the largest for each symbol.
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
        """Just enough for `bind`."""
        return Trace(self.inputs, {}, (), self.guards, self.pinned, {}, symbolic_feeds=self.symbolic_feeds)

    def without_values(self) -> "Trace":
        """Just enough for a run, which needs only the shapes and types of the outputs."""
        outputs = {name: make(Input(name), (), x.shape, x.dtype) for name, x in self.outputs.items()}
        return replace(self, outputs=outputs, checks=())

    def batch_key(self, sizes: Sizes) -> tuple[int, ...]:
        """Equal for runs that may be stacked."""
        return tuple([size for symbol, size in sizes.values.items() if symbol not in self._outside_the_key])

    @cached_property
    def _outside_the_key(self) -> frozenset[Symbol]:
        """The pools may grow while a run waits, and are then the same for all."""
        return self.ragged.union(*(symbols(x.shape[0]) for x in self.pooling.pools.values()) if self.pooling else ())

    @cached_property
    def _check_guards(self) -> Callable[[Shapes], Sizes | None]:
        contents = {RESERVED + name: shape for name, shape in self.symbolic_feeds.items()}
        return compile_guards({name: x.shape for name, x in self.inputs.items()} | contents, self.guards)


@dataclass(frozen=True, eq=False)
class Pooling:
    """What a run needs to know of a trace that keeps its state in pools (carry.py)."""

    pools: dict[str, Value]
    """As they are before the stage. Those that it writes are among its outputs, under the same names."""
    appends: tuple[bool, ...]
    """For each group, whether the state keeps its rows. If not, the fresh ones replace them."""
    fresh: Shape
    """How many rows each group has had written by the end of the stage."""
    dropped: Shape
    """How many rows each group that keeps its rows has lost from its front by then, as a sliding window does."""

    @cached_property
    def counts(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """From one run's free sizes to `fresh` and `dropped`."""
        return compile_shapes([self.fresh, self.dropped])


@dataclass(frozen=True, eq=False)
class Stacking:
    """What a run needs to know of a trace that serves several runs (stacking.py)."""

    run_guards: Trace
    """The guards that each run must pass by itself."""
    run_sizes: tuple[Size, ...]
    """What each run's row of `RUN_SIZES` holds."""
    output_shapes: dict[str, Shape]
    """Each run's own part of the outputs, but for the pools."""

    @cached_property
    def shapes_of_run(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """From one run's free sizes to `run_sizes` and then each of `output_shapes`."""
        return compile_shapes([self.run_sizes, *self.output_shapes.values()])
