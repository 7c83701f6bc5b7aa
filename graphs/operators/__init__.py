"""ONNX's operators, each a function from traced values to traced values."""

from lahar.graphs.operators import activations, arithmetic, indexing, linear, norms, reductions, shapes, windows
from lahar.graphs.operators.registry import call, check_supported, is_supported

__all__ = [
    "activations",
    "arithmetic",
    "call",
    "check_supported",
    "indexing",
    "is_supported",
    "linear",
    "norms",
    "reductions",
    "shapes",
    "windows",
]
