"""A program: a trace made into steps for one target. Its sizes are still symbolic."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lahar.graphs.arrays import copy
from lahar.graphs.layout import Layout, aligned, dense, row_major
from lahar.graphs.passes.convolutions import lower_convolution
from lahar.graphs.passes.fusion import fuse
from lahar.graphs.passes.halves import halve
from lahar.graphs.passes.products import prepare_product
from lahar.graphs.passes.rewrite import rewrite
from lahar.graphs.passes.scales import fold_scale
from lahar.graphs.passes.softmax import fuse_attention, lower_softmax
from lahar.graphs.passes.splitting import split
from lahar.graphs.primitives import Array, Copy, Input
from lahar.graphs.sizes import Guard, Sizes, recording_guards
from lahar.graphs.steps import Step, is_free, rearranges
from lahar.graphs.target import Target
from lahar.graphs.trace import Shapes, Trace
from lahar.graphs.values import Value, within_layer


@dataclass(frozen=True, eq=False)
class Program:
    trace: Trace
    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    """The stored values that hold, in row-major order, the trace's outputs and then its checks."""
    layouts: dict[Value, Layout]
    """Of every stored value."""
    guards: frozenset[Guard]
    """What the passes assumed, beyond what the trace did."""

    @property
    def weights(self) -> list[Value]:
        return [value for value in self.layouts if value.folded]

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """The sizes for these feeds, or None if they need another program."""
        sizes = self.trace.bind(shapes, feeds)
        return sizes if sizes and all(guard.passes(sizes) for guard in self.guards) else None


def compile_program(trace: Trace, target: Target) -> Program:
    results = [*trace.outputs.values(), *(flag for flag, _ in trace.checks)]
    with recording_guards() as guards:
        results = rewrite(results, fold_scale)
        if target.family == "gpu":
            results = rewrite(results, fuse_attention)
        results = rewrite(results, lambda value, _: lower_softmax(value))
        if target.family != "host":
            results = rewrite(results, lambda value, _: lower_convolution(value, target))
            results = rewrite(results, lambda value, _: prepare_product(value, target))
            results = rewrite(results, lambda value, _: split(value, target))
        if target.precision == "fp16":
            results = halve(results)
        results = [_holder(value) for value in results]
        steps = fuse(results, target)

    layouts = {value: dense(value.shape) for step in steps for value in step.operands}
    for step in steps:
        # An elementwise kernel runs straight through its tensors, and gains nothing from aligned rows.
        tiled = step.core or isinstance(step.result.primitive, Copy)
        layouts[step.result] = aligned(step.result, target.quantum if tiled else 1)
    layouts |= {value: dense(value.shape) for value in (list(layouts) if target.family == "host" else results)}
    return Program(trace, tuple(steps), tuple(results), layouts, frozenset(guards))


def _holder(result: Value) -> Value:
    """A value whose storage can be read back as the result."""
    base = result
    while rearranges(base) and row_major(base) and row_major(base.inputs[0]):
        base = base.inputs[0]
    if row_major(base) and not (is_free(base) or base.folded or isinstance(base.primitive, Input)):
        return base
    with within_layer(result.layer):
        return replace(copy(result), recipe=None)
