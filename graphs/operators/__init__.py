"""ONNX's operators, each a function from traced values to traced values. Importing a module registers its own."""

from lahar.graphs.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    blocks,
    control,
    conv_transpose,
    detection,
    einsum,
    gguf,
    indexing,
    kernel,
    linear,
    linear_attention,
    losses,
    microsoft,
    norms,
    packed,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    trigonometry,
    windows,
)
from lahar.graphs.operators.registry import call
from lahar.graphs.operators.support import check_supported, is_supported

__all__ = ["call", "check_supported", "is_supported"]
