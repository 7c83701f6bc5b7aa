"""onnxruntime's RotaryEmbedding, which differs from ONNX's in how positions and heads are given."""

from lahar.graphs.ir.arrays import arange, narrow, reshape
from lahar.graphs.ir.values import Value, cast
from lahar.graphs.operators.attention import rotary_embedding
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.operands import expect


@microsoft("RotaryEmbedding")
def rotary(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A single position id is that of the first token. `is_packed_batching` and `scale` change no result."""
    expect("cosines", cosines, (None, None))
    expect("sines", sines, cosines.shape)
    if position_ids.rank < 2:
        position_ids = reshape(position_ids, (1, 1)) + cast(arange(x.shape[-2], 2, 1), position_ids.dtype)
    heads = num_heads or int(x.shape[-1] // (2 * cosines.shape[1]))
    if 0 < (half := rotary_embedding_dim // 2) < cosines.shape[1]:  # onnxruntime reads them as if they had short rows.
        rows = cosines.shape[0]
        cosines, sines = (
            reshape(narrow(reshape(t, [t.count]), 0, 0, rows * half), (rows, half)) for t in (cosines, sines)
        )
    return rotary_embedding(
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
