"""onnxruntime's rotary embeddings, which differ from ONNX's in how positions and heads are given."""

from collections.abc import Sequence

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, gather, move_axis, narrow, reshape
from lahar.graphs.ir.values import Value, cast, constant
from lahar.graphs.operators.attention import rotary_embedding
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened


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


@microsoft("MRotaryEmbedding", choices={"mrope_layout": range(2)})
def multimodal_rotary(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, one in height and one in width. Each angle is looked up by one of the three.

    `mrope_section` says how many angles each position has. They lie in three runs, or with `mrope_layout` take turns.
    """
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise GraphError(f"its mrope_section must be three numbers from 0 up, but is {list(mrope_section)}")
    expect("cosines", cosines, (None, half := sum(mrope_section)))
    expect("sines", sines, cosines.shape)
    expect("position ids", position_ids, (3, x.shape[0], x.shape[-2]))
    turn, place = np.divmod(np.arange(half), 3)
    in_turns = np.where(turn < np.array(mrope_section)[place], place, 0)
    owners = constant(in_turns if mrope_layout else np.repeat(range(3), mrope_section), np.int32)
    positions = cast(checked(position_ids, cosines.shape[0], from_end=False), np.int32)
    places = move_axis(gather(positions, owners, 0), 0, 2) * half + arange(half)
    cosines, sines = (widened(gather(reshape(table, [table.count]), places, 0)) * scale for table in (cosines, sines))
    return rotary_embedding(
        x, cosines, sines, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )
