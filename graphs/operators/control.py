"""Control flow. Layers with subgraphs are listed here and carried out elsewhere, by the tracer or by the run."""

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import fold_barrier
from lahar.graphs.ir.constants import fail_if
from lahar.graphs.ir.values import Value, apply, evaluate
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


@operator("Assert", domain="lahar", since=1)
def asserting(x: Value, condition: Value, *, message: str) -> Value:
    """Gives x, and fails the run with the message unless all of the condition is true."""
    if not (condition.folded and not condition.replaceable and evaluate(condition).all()):
        fail_if(fold_barrier(apply("equal", condition, False)), message)
    return x
