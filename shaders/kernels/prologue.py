"""The prologue of a matmul of one row: the sums that a norm before it takes, which each workgroup works out itself.

    x ─▶ square ─▶ sum ─▶ 1 / sqrt ─┐         before the loop over K, by all of the workgroup's lanes together
    └───────────────────────────────┴▶ multiply ─▶ matmul         in that loop, as each element is loaded

That repeats a little arithmetic in every workgroup, and saves a dispatch and its barrier.
"""

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements
from lahar.shaders.codegen.functions import register_type, where
from lahar.shaders.codegen.places import unravel
from lahar.shaders.codegen.spread import spread
from lahar.shaders.kernels.reduction import accumulate, vectors_per_iteration
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce


def sum_prologue(elements: Elements, step: Step) -> dict[Value, Var]:
    """Emits each sum of the step's prologue. Every lane gets them, to give to `elements.read` of the left side."""
    k, sums = elements.k, dict[Value, Var]()
    for value in step.prologue:
        row = dense(value.inputs[0].shape)
        share = spread(k.target, vectors_per_iteration(row.count, k.target))._replace(lanes=k.lanes)
        accumulator = k.cell(k.constant(0, register_type(value.dtype)))
        with k.loop(ceil_div(row.count, share.width)) as iteration:
            total = accumulator.get()
            for index in share.indices(iteration, k.lane):
                more = accumulate(elements, step, value, total, unravel(index, row), sums)
                total = where(k.inside((index, row.count)), more, total)
            accumulator.set(total)
        (sums[value],) = all_reduce(Var.__add__, [accumulator.get()], k.lanes)
    if sums:  # What follows from the sums alone, such as a square root, is thus emitted before the loop and not in it.
        left = step.matmuls[0].inputs[0]
        elements.read(left, (0,) * left.rank, sums)
    return sums
