"""Decides which version of an operator a node means, in a model that may be newer than Lahar."""

import onnx

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.layers import NEWEST_OPSET
from lahar.graphs.operators.registry import OPERATORS


def known_opset(domain: str, op: str, opset: int) -> int:
    """Returns an opset that Lahar knows, in which the operator means the same. Raises if that cannot be shown."""
    newest = 1 if domain else NEWEST_OPSET
    if opset <= newest or (domain, op) not in OPERATORS:
        return opset
    if opset > onnx.defs.C.schema_version_map().get(domain, (0, 0))[1] or not onnx.defs.has(op, opset, domain):
        problem = f"onnx {onnx.__version__} cannot tell whether {op} has changed since. Upgrade onnx or Lahar"
    elif (changed := onnx.defs.get_schema(op, opset, domain).since_version) > newest:
        problem = f"{op} changed in opset {changed}. Upgrade Lahar"
    else:
        return newest
    raise UnsupportedError(
        f"the model has opset {opset} of {domain or 'ONNX'}, but Lahar knows only up to {newest}, and {problem}, "
        f"or export the model with opset {newest}."
    )
