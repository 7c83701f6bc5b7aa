"""Makes the trace of one run into that of several, whose feeds are stacked along a new first axis."""

from dataclasses import replace

from lahar.graphs.ir import arrays
from lahar.graphs.ir.constants import RANDOM
from lahar.graphs.ir.sizes import Symbol
from lahar.graphs.ir.values import toposort, within_layer
from lahar.graphs.tracing.carry import RUN_SIZES, GroupInputs, NotPooled
from lahar.graphs.tracing.traces import Trace
from lahar.graphs.tracing.vectorize import Vectorizer


def stacked(trace: Trace, runs: int) -> Trace:
    assert trace.pooling
    if trace.pinned or RANDOM in trace.supplied:
        raise NotPooled("a feed sets its shapes" if trace.pinned else "it draws random numbers")
    lengths = [trace.inputs[GroupInputs.of(group).length] for group in range(len(trace.pooling.fresh))]
    batch = Vectorizer(
        Symbol("runs", value=runs).size, frozenset(trace.pooling.ragged), {*trace.pooling.pools, *lengths}
    )
    flags = [flag for flag, _ in trace.checks]
    for value in toposort(
        [*trace.inputs.values(), *trace.supplied.values(), *trace.outputs.values(), *flags], lambda x: x.folded
    ):
        with within_layer(value.layer):
            batch.add(value)

    outputs = {name: x for name, x in trace.outputs.items() if name not in trace.inputs}
    pooling = replace(
        trace.pooling,
        each=trace.only_guards(),
        run_sizes=tuple(batch.run_sizes),
        output_shapes=tuple(x.shape for x in outputs.values()),
    )
    return replace(
        trace,
        inputs={name: batch.new[x] for name, x in trace.inputs.items()},
        outputs={name: batch.each(x) if name in outputs else batch.new[x] for name, x in trace.outputs.items()},
        checks=tuple((arrays.reduce("maximum", batch.each(flag), [0]), text) for flag, text in trace.checks),
        supplied={name: batch.new[x] for name, x in trace.supplied.items()} | {RUN_SIZES: batch.table},
        pooling=pooling,
    )
