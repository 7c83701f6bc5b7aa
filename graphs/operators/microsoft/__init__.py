"""The `com.microsoft` domain, which onnxruntime's exporters and optimisers write.

These operators have no specification but onnxruntime's CPU kernels, so they follow those, corners included.
"""

from lahar.graphs.operators.microsoft import (  # noqa: F401
    attention,
    block_scaled,
    experts,
    fused,
    group_query_attention,
    integer_blocks,
    linear_attention,
    norms,
    packed_attention,
    quantized,
    rotary,
    sparse_attention,
)
