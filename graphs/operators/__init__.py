"""ONNX's operators, each a function from traced values to traced values. Importing a module registers its own."""

from lahar.graphs.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    blocks,
    chance,
    control,
    einsum,
    indexing,
    linear,
    losses,
    norms,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    signals,
    spreading,
    transformers,
    trigonometry,
    windows,
)
from lahar.graphs.operators.registry import call, check_supported, is_supported

__all__ = ["call", "check_supported", "is_supported"]
