"""Control flow is listed here and carried out elsewhere: the tracer splices branches, and a run turns loops."""

from lahar.graphs.errors import GraphError
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, constant


@operator("If")
@operator("Loop")
@operator("Scan", since=9)
def control_flow(*inputs: Value, **attributes: object) -> Value:
    """Only a malformed If comes this far."""
    raise GraphError("it takes one condition, of one element")


@operator("OptionalHasElement")
def has_element(x: Value | None = None) -> Value:
    return constant(x is not None)
