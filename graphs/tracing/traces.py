"""A trace: the values that a stage's layers come to, and the feeds for which that holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes, compile_guards, compile_shapes
from lahar.graphs.ir.sizes import Guard, Shape, Size, Sizes, Symbol
from lahar.graphs.ir.values import Value
from lahar.graphs.tracing.stages import Cut


@dataclass(frozen=True, eq=False)
class Trace:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: tuple[tuple[Value, str], ...]
    guards: frozenset[Guard]
    pinned: dict[str, bytes]
    supplied: dict[str, Value]
    """The inputs that the run itself makes, such as random words. Their shapes follow from those of the others."""
    cut: Cut | None = None
    pooling: "Pooling | None" = None
    passed: dict[str, str] = field(default_factory=dict)
    """The outputs that are sequences or optionals on the host, and the stage's inputs that they are."""

    @property
    def is_whole(self) -> bool:
        """Whether its own outputs are all that the run gives."""
        return not (self.cut or self.passed)

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """The sizes for other feeds, or None if this trace does not hold for them."""
        for name, contents in self.pinned.items():
            if name not in feeds or feeds[name].tobytes() != contents:
                return None
        return self._check_guards(shapes)

    def only_guards(self) -> "Trace":
        """Just enough for `bind`."""
        return Trace(self.inputs, {}, (), self.guards, self.pinned, {})

    @cached_property
    def _check_guards(self) -> Callable[[Shapes], Sizes | None]:
        return compile_guards({name: x.shape for name, x in self.inputs.items()}, self.guards)


@dataclass(frozen=True, eq=False)
class Pooling:
    """What a run needs to know of a trace that keeps its state in pools (carry.py)."""

    pools: tuple[Value, ...]
    appends: tuple[bool, ...]
    """For each group, whether the state keeps its rows. If not, the fresh ones replace them."""
    fresh: Shape
    """How many rows each group writes."""
    ragged: tuple[Symbol, ...]
    """The sizes in which runs may differ and still go together."""
    each: Trace | None = None
    """For several runs together, the guards that each must pass by itself."""
    run_sizes: tuple[Size, ...] = ()
    """Then too, what each run's row of `RUN_SIZES` holds."""
    output_shapes: tuple[Shape, ...] = ()
    """Then too, each run's own part of the outputs that are not carried."""

    @cached_property
    def of_run(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """From one run's free sizes to `fresh`, `run_sizes` and then each of `output_shapes`."""
        return compile_shapes([self.fresh, self.run_sizes, *self.output_shapes])
