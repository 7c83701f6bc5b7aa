"""A program: a trace made into steps for one target. Its sizes are still symbolic."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lahar.graphs.ir.assumptions import Assumption
from lahar.graphs.ir.layout import Layout, aligned, dense
from lahar.graphs.ir.primitives import (
    ArgSort,
    Concat,
    Convolution,
    Copy,
    Custom,
    Gather,
    Input,
    Map,
    MatMul,
    Reduce,
    Scan,
    Scatter,
    Softmax,
    View,
)
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import Size, nonnegative, recording_guards, traced_value
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.attention import fuse_attention
from lahar.graphs.passes.common_subexpressions import eliminate_common_subexpressions
from lahar.graphs.passes.custom import prepare_custom
from lahar.graphs.passes.fold_scales import fold_scale
from lahar.graphs.passes.fp16 import to_fp16
from lahar.graphs.passes.fusion.fuse import fuse
from lahar.graphs.passes.fusion.reshapes import cancel_reshape
from lahar.graphs.passes.im2col import lower_convolution
from lahar.graphs.passes.in_place import prepare_in_place, store_results
from lahar.graphs.passes.indexed_matmul import index_weights
from lahar.graphs.passes.lowering.image_reductions import reduce_rows_first
from lahar.graphs.passes.lowering.linear_attention import lower_linear_attention
from lahar.graphs.passes.lowering.recurrence import prepare_recurrence
from lahar.graphs.passes.lowering.sharding import shard
from lahar.graphs.passes.lowering.softmax import lower_softmax
from lahar.graphs.passes.lowering.sort import lower_sort, sort_scatter
from lahar.graphs.passes.lowering.split_k import split_k
from lahar.graphs.passes.lowering.splitting import split
from lahar.graphs.passes.matmul import prepare_matmul
from lahar.graphs.passes.merge_matmuls import merge_matmuls
from lahar.graphs.passes.quantized.activations import quantize_activations
from lahar.graphs.passes.quantized.dot_products import use_dot_products
from lahar.graphs.passes.quantized.fp16_tiles import unpack_to_fp16
from lahar.graphs.passes.quantized.integer_matmul import multiply_in_floats
from lahar.graphs.passes.quantized.qdq import multiply_codes
from lahar.graphs.passes.quantized.weights import keep_quantized
from lahar.graphs.passes.rewrite import Pass, rewriting
from lahar.graphs.passes.slice_pushdown import push_down_slices
from lahar.graphs.passes.winograd import use_winograd
from lahar.graphs.tracing.traces import Trace

PASSES: list[Pass] = [
    push_down_slices,
    rewriting(use_dot_products, on=MatMul | Convolution),
    rewriting(multiply_codes, on=MatMul | Convolution),
    rewriting(index_weights, on=MatMul),
    eliminate_common_subexpressions,
    rewriting(fold_scale, on=Map),
    merge_matmuls,
    rewriting(fuse_attention, on=MatMul),
    rewriting(cancel_reshape, on=View),
    rewriting(lower_softmax, on=Softmax),
    shard,
    rewriting(use_winograd, on=Convolution),
    rewriting(lower_convolution, on=Convolution),
    multiply_in_floats,
    rewriting(keep_quantized, on=MatMul | Gather),
    rewriting(prepare_matmul, on=MatMul),
    rewriting(lower_sort, on=ArgSort),
    rewriting(sort_scatter, on=Scatter),
    rewriting(reduce_rows_first, on=Reduce),
    lower_linear_attention,
    rewriting(prepare_recurrence, on=Recurrence),
    rewriting(split, on=Reduce | Scan | Concat),
    rewriting(split_k, on=MatMul),
    to_fp16,
    rewriting(quantize_activations, on=MatMul),
    unpack_to_fp16,
    # From here on a value may be stored though it is constant, so no pass that folds may follow.
    rewriting(prepare_in_place),
    store_results,
    prepare_custom,
]
"""The passes in their order. Each decides for itself whether it applies to the target. Fusion comes after them all."""

MOST_PAST_BUDGET, MOST_SHRINKING = 1024, 64
"""The most shards past the budget that are worth compiling, and the most that a second attempt shrinks shards by."""


@dataclass(frozen=True, eq=False)
class Program:
    trace: Trace
    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    """The stored values that hold, in row-major order, the trace's outputs, its checks, and any further shards."""
    layouts: dict[Value, Layout]
    """The layout of every stored value."""
    guarded: Trace
    """The trace with the passes' guards too. Its `bind` tells which feeds the program serves."""
    oversized: bool = False
    """Whether a tensor was found too large for the device. It has been sharded, unless it is far past the budget."""
    assumptions: tuple[Assumption, ...] = ()
    """What the operators and the passes have relied on about the parameters' contents."""

    @property
    def weights(self) -> list[Value]:
        return [value for value in self.layouts if value.folded]


def compile_program(trace: Trace, target: Target, budget: float = math.inf) -> Program:
    """Runs the passes and fusion on a trace.

    Only fusion tells which values are stored, so sharding waits until a first attempt has stored too large a tensor.
    Shards need not all be alive at once, so a tensor past the `budget` may yet fit, as attention's scores do. But a
    program with very many such shards is left whole, for the run to refuse without compiling them all first.
    """
    with recording_guards() as guards:
        program = _compile(trace, target, [x for x in PASSES if x is not shard])
        sizes = _stored_bytes(program) if target.runs_kernels else {}
        if oversized := _any_above(sizes.values(), target.tensor_bytes):
            past = [size for x, size in sizes.items() if not x.folded and traced_value(size) > budget]
            if sum(past) <= MOST_PAST_BUDGET * target.shard_bytes:
                program = _sharded(trace, target)
    return replace(program, guarded=replace(trace, guards=trace.guards.union(guards)), oversized=oversized)


def _sharded(trace: Trace, target: Target) -> Program:
    """Compiles with sharding.

    If later passes pad or unpack a shard past the limit, tries once more with smaller ones.
    """
    program = _compile(trace, target, PASSES)
    if (overrun := max(_overrun(x, size, target) for x, size in _stored_bytes(program).items())) > 1:
        smaller = partial(shard, shrink=min(math.ceil(overrun), MOST_SHRINKING))
        program = _compile(trace, target, [smaller if x is shard else x for x in PASSES])
    _any_above(_stored_bytes(program).values(), target.tensor_bytes)  # The program holds only while its shards fit.
    return program


def _overrun(value: Value, size: Size, target: Target) -> float:
    """Returns a tensor's size over its limit.

    A feed or joined shards are read straight through, so theirs is higher.
    """
    is_streamed = isinstance(value.primitive, Input | Concat | Copy) and not value.folded
    return traced_value(size) / (target.allocation_bytes if is_streamed else target.tensor_bytes)


def _compile(trace: Trace, target: Target, passes: Sequence[Pass]) -> Program:
    results = [*trace.outputs.values(), *(flag for flag, _ in trace.checks)]
    for apply_pass in passes:
        results = apply_pass(results, target)
    steps = fuse(results, target)
    return Program(trace, tuple(steps), tuple(results), _layouts(steps, results, target), trace)


def _stored_bytes(program: Program) -> dict[Value, Size]:
    """Returns the bytes of each stored tensor, other than a state's pools, whose size the state bounds."""
    pools = program.trace.pooling.pools.values() if program.trace.pooling else ()
    shapes = {x.shape for x in pools}
    return {x: layout.count * x.dtype.itemsize for x, layout in program.layouts.items() if x.shape not in shapes}


def _any_above(sizes: Iterable[Size], limit: int) -> bool:
    """Whether any size passes the limit, with guards that keep the answer true for each size.

    Every run checks the guards, so a size gets none if it is always below another that fits.
    """
    fitting, above = list[Size](), False
    for size in sorted(dict.fromkeys(sizes), key=traced_value, reverse=True):
        if any(nonnegative(other - size) for other in fitting):
            continue
        if size > limit:
            above = True
        else:
            fitting.append(size)
    return above


def _layouts(steps: Sequence[Step], results: Sequence[Value], target: Target) -> dict[Value, Layout]:
    """Lays out each stored value in its own order, or row-major if the host or an in-place step accesses it."""
    layouts = {value: dense(value.shape) for step in steps for value in step.tensors}
    plain = {*results, *(x for step in steps for pair in step.overwrites.items() for x in pair)}
    plain.update(x for step in steps if isinstance(step.result.primitive, Custom) for x in step.tensors)
    for step in steps if target.runs_kernels else ():
        # An elementwise kernel runs straight through its tensors, and gains from aligned rows only if theirs are.
        tiled = step.core is not None or isinstance(step.result.primitive, Copy)
        tiled = tiled or any(layouts[x].extents != x.shape for x in step.operands)
        layouts |= {x: aligned(x, target.vector_width if tiled else 1) for x in step.results if x not in plain}
    return layouts
