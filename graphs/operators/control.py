"""Layers with subgraphs are listed here and carried out elsewhere, by the tracer or by the run."""

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.values import Value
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
