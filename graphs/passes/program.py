"""A program: a trace made into steps for one target. Its sizes are still symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lahar.graphs.ir.layout import Layout, aligned, dense
from lahar.graphs.ir.primitives import Copy, Custom
from lahar.graphs.ir.sizes import recording_guards
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.attention import fuse_attention
from lahar.graphs.passes.custom import prepare_custom
from lahar.graphs.passes.fold_scales import fold_scale
from lahar.graphs.passes.fp16 import to_fp16
from lahar.graphs.passes.fusion.grouping import fuse
from lahar.graphs.passes.im2col import lower_convolution
from lahar.graphs.passes.in_place import prepare_in_place, store_results
from lahar.graphs.passes.indexed_matmul import index_weights
from lahar.graphs.passes.lowering.linear_attention import lower_linear_attention
from lahar.graphs.passes.lowering.recurrence import prepare_recurrence
from lahar.graphs.passes.lowering.softmax import lower_softmax
from lahar.graphs.passes.lowering.sort import lower_sort, sort_scatter
from lahar.graphs.passes.lowering.split_k import split_k
from lahar.graphs.passes.lowering.splitting import split
from lahar.graphs.passes.matmul import prepare_matmul
from lahar.graphs.passes.merge_matmuls import merge_matmuls
from lahar.graphs.passes.quantized.dot_products import use_dot_products
from lahar.graphs.passes.quantized.integer_matmul import multiply_in_floats
from lahar.graphs.passes.quantized.qdq import multiply_codes
from lahar.graphs.passes.quantized.weights import keep_quantized
from lahar.graphs.passes.rewrite import Pass, rewriting
from lahar.graphs.passes.sharing import share_equal_values
from lahar.graphs.passes.slices import compute_only_slices
from lahar.graphs.passes.winograd import use_winograd
from lahar.graphs.tracing.traces import Trace

PASSES: list[Pass] = [
    compute_only_slices,
    rewriting(use_dot_products),
    rewriting(multiply_codes),
    rewriting(index_weights),
    share_equal_values,
    rewriting(fold_scale),
    merge_matmuls,
    rewriting(fuse_attention),
    rewriting(lower_softmax),
    rewriting(use_winograd),
    rewriting(lower_convolution),
    multiply_in_floats,
    rewriting(keep_quantized),
    rewriting(prepare_matmul),
    rewriting(lower_sort),
    rewriting(sort_scatter),
    lower_linear_attention,
    rewriting(prepare_recurrence),
    rewriting(split),
    rewriting(split_k),
    to_fp16,
    # From here on a value may be stored though it is constant, so no pass that folds may follow.
    rewriting(prepare_in_place),
    store_results,
    prepare_custom,
]
"""In their order. Each decides for itself whether it applies to the target. Fusion comes after them all."""


@dataclass(frozen=True, eq=False)
class Program:
    trace: Trace
    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    """The stored values that hold, in row-major order, the trace's outputs, its checks, and what nobody reads."""
    layouts: dict[Value, Layout]
    """Of every stored value."""
    guarded: Trace
    """The trace with the passes' guards too. Its `bind` tells which feeds the program serves."""

    @property
    def weights(self) -> list[Value]:
        return [value for value in self.layouts if value.folded]


def compile_program(trace: Trace, target: Target) -> Program:
    results = [*trace.outputs.values(), *(flag for flag, _ in trace.checks)]
    with recording_guards() as guards:
        for apply_pass in PASSES:
            results = apply_pass(results, target)
        steps = fuse(results, target)
    guarded = replace(trace, guards=trace.guards.union(guards))
    return Program(trace, tuple(steps), tuple(results), _layouts(steps, results, target), guarded)


def _layouts(steps: Sequence[Step], results: Sequence[Value], target: Target) -> dict[Value, Layout]:
    """Results keep their natural order, unless the host, the caller or an in-place step takes them as they lie."""
    layouts = {value: dense(value.shape) for step in steps for value in step.tensors}
    plain = {*results, *(x for step in steps if step.overwrites is not None for x in (step.overwrites, step.result))}
    plain.update(x for step in steps if isinstance(step.result.primitive, Custom) for x in step.tensors)
    for step in steps if target.runs_kernels else ():
        # An elementwise kernel runs straight through its tensors, and gains from aligned rows only if theirs are.
        tiled = step.core is not None or isinstance(step.result.primitive, Copy)
        tiled = tiled or any(layouts[x].extents != x.shape for x in step.operands)
        layouts |= {x: aligned(x, target.vector_width if tiled else 1) for x in step.results if x not in plain}
    return layouts
