"""Makes the trace of one run into that of several, whose feeds are stacked along a new first axis.

In this folder, a run is what the scheduler calls a member of a batch.
"""

from dataclasses import replace

import numpy as np

from lahar.graphs.ir import arrays
from lahar.graphs.ir.primitives import Input
from lahar.graphs.ir.sizes import Symbol
from lahar.graphs.ir.values import make, toposort, within_layer
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import RUN_SIZES, RUNS, NotStackable, Stacking, Trace
from lahar.graphs.tracing.vectorize import Vectorizer


def stacked(trace: Trace, stage: Stage, count: int) -> Trace:
    """Returns the trace for `count` runs of a stage, given the trace for one."""
    cut, runs = trace.cut, Symbol("runs", value=count).size
    if cut and cut.layer:
        raise NotStackable(f"it runs in stages, with layer {cut.layer.name!r} between two of them")
    if len(stage.tensors) < len(stage.inputs):
        raise NotStackable("it has sequences or optionals")
    pools = trace.pooling.pools if trace.pooling else {}
    batch = Vectorizer(runs, trace.ragged, {*pools.values(), *(trace.inputs[name] for name in stage.size_inputs)})
    flags = [flag for flag, _ in trace.checks]
    ends = [*trace.inputs.values(), *trace.supplied.values(), *trace.outputs.values(), *flags]
    for value in toposort(ends, lambda x: x.folded):
        with within_layer(value.layer):
            batch.add(value)

    shapes = {name: x.shape for name, x in trace.outputs.items() if name not in pools}
    inputs = {name: batch.new[x] for name, x in trace.inputs.items()}
    return replace(
        trace,
        inputs=inputs | {RUNS: make(Input(RUNS), (), (runs,), np.int32)},
        outputs={name: batch.batched(x) if name in shapes else batch.new[x] for name, x in trace.outputs.items()},
        checks=tuple((arrays.reduce("maximum", batch.batched(flag), [0]), text) for flag, text in trace.checks),
        supplied={name: batch.new[x] for name, x in trace.supplied.items()} | {RUN_SIZES: batch.table},
        cut=cut and replace(cut, rest=replace(cut.rest, stacked=True)),
        stacking=Stacking(trace.only_guards(), tuple(batch.run_sizes), shapes),
    )
