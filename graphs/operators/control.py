"""Layers with subgraphs are listed here and carried out elsewhere, by the tracer or by the run."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import scatter
from lahar.graphs.ir.constants import known_sizes
from lahar.graphs.ir.sizes import equal
from lahar.graphs.ir.values import Value, broadcast, cast
from lahar.graphs.operators.registry import operator


@operator("If")
@operator("Loop")
@operator("Scan", since=9)
@operator("Scan", since=8, unsupported_inputs={0: "sequence_lens"})
@operator("SequenceMap")
@operator("FlexAttention", domain="ai.onnx.preview", since=1)
def control_flow(*inputs: Value, **attributes: object) -> Value:
    """Only a malformed If comes this far."""
    raise GraphError("it takes one condition, of one element")


@operator("RepeatRow", domain="lahar", since=1)
def repeat_row(row: Value, count: Value) -> Value:
    """Makes the tensor for a loop's scan output, from what the first iteration gave."""
    return broadcast(row, (*known_sizes(count), *row.shape[1:]))


@operator("SetRow", domain="lahar", since=1)
def set_row(stack: Value, number: Value, row: Value) -> Value:
    """Writes a later iteration's scan output. A row of another shape or type is given back, and so ends the attempt."""
    if (row.rank, row.dtype) != (stack.rank, stack.dtype) or not all(map(equal, row.shape[1:], stack.shape[1:])):
        return row
    return scatter(stack, broadcast(cast(number, np.int32), row.shape), row, 0)
