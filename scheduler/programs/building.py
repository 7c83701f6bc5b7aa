"""Builds a stage's program. Importing this file imports the compiler, which a process with a full cache never does."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace

from lahar.graphs.ir.assumptions import recording_assumptions
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.primitives import Epoch, hiding_parameters
from lahar.graphs.ir.sizes import traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.passes.program import Program, compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.scheduler.memory.weight_keys import weight_keys
from lahar.scheduler.planning.buckets import footprint
from lahar.scheduler.planning.order import schedule
from lahar.scheduler.programs.outline import Outline, ScheduledProgram


def build(
    stage: Stage,
    shapes: Shapes,
    arrays: Mapping[str, Array],
    dtypes: Mapping[str, DType],
    varying: Collection[str],
    target: Target,
    queues: int,
    budget: int,
    epoch: Epoch,
) -> tuple[Outline, ScheduledProgram]:
    """Traces a stage for these feeds, compiles the trace and orders its steps. Returns the outline and the program."""
    with hiding_parameters(), recording_assumptions(epoch) as assumptions:
        program = compile_program(trace(stage, shapes, arrays, dtypes, target, varying), target, budget)
    program = replace(program, assumptions=tuple(assumptions))
    order, keyed = schedule(program, queues), zip(program.weights, weight_keys(program.weights), strict=True)
    outline = Outline(
        name=secrets.token_hex(16),
        guarded=program.guarded.only_guards(),
        trace=program.trace.without_values(),
        weights=[(key.digest if key.is_persistent else x, int(x.count) * x.dtype.itemsize) for x, key in keyed],
        footprint=footprint(program.trace, order, program.layouts),
        assumptions=program.assumptions,
        oversized=program.oversized,
        steps=len(program.steps),
    )
    return outline, (program, order)


def is_past_the_budget(program: Program, budget: int) -> bool:
    """Whether a tensor is larger than the budget, and so may have been left unsharded.

    Such a program is of no use to a process with a larger budget, so it is kept out of the disk cache.
    """
    sizes = (traced_value(layout.count) * x.dtype.itemsize for x, layout in program.layouts.items())
    return program.oversized and max(sizes) > budget
