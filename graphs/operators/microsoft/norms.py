"""Layer normalization and RMS normalization of a sum: a residual connection, or a token's embeddings."""

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, full, gather, pick, reduce
from lahar.graphs.ir.values import Value, apply, cast
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft.domain import microsoft, wide_sum
from lahar.graphs.operators.norms import layer_norm, rms_norm_with_scale
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.registry import operator


@operator("SimplifiedLayerNormalization", since=1)
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """onnxruntime's name for RMSNormalization, which it writes in the default domain."""
    return rms_norm_with_scale(x, scale, axis, epsilon)


def _check_rows(x: Value, gamma: Value, **vectors: Value | None) -> None:
    """The rows of x, and each of the `vectors`, must be as long as gamma."""
    expect("gamma", gamma, [None])
    for name, vector in vectors.items():
        expect(name, vector, gamma.shape)
    expect("gamma", gamma, x.shape[-1:])


def _skip_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    expect("skip", skip, (*[None] * (skip.rank - 1), x.shape[-1]))
    expect_broadcast("skip", skip, x.shape)
    return wide_sum(x, skip, bias)


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    _check_rows(x, gamma, beta=beta, bias=bias)
    total = _skip_sum(x, skip, bias)
    result, mean, inverse = layer_norm(total, gamma, beta, epsilon=epsilon)
    return [cast(result, x.dtype), mean, inverse, cast(total, x.dtype)]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    _check_rows(x, gamma, bias=bias)
    total = _skip_sum(x, skip, bias)
    result, inverse = rms_norm_with_scale(total, gamma, -1, epsilon)
    return [cast(result, x.dtype), full(inverse.shape, 0, inverse.dtype), inverse, cast(total, x.dtype)]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Value]:
    if segments is None and segment_ids is not None:
        raise GraphError("its segment ids need embeddings")
    expect("segment ids", segment_ids, ids.shape)
    expect("position ids", position_ids, ids.shape, (1, ids.shape[1]))
    pairs = [
        (words, ids),
        (positions, position_ids if position_ids is not None else arange(ids.shape[1])),
        (segments, segment_ids),
    ]
    embeddings = [
        gather(table, checked(rows, table.shape[0], from_end=False), 0)
        for table, rows in pairs
        if table is not None and rows is not None
    ]
    return normalized_embeddings(embeddings, gamma, beta, ids, mask, epsilon)


def normalized_embeddings(
    embeddings: list[Value], gamma: Value, beta: Value, ids: Value, mask: Value | None, epsilon: float
) -> list[Value]:
    """The second result counts the ones in each row of the mask, and the third is the plain sum."""
    expect("ids", ids, (None, None))
    expect("mask", mask, ids.shape)
    for embedding in embeddings:
        _check_rows(embedding, gamma, beta=beta)
    total, dtype = wide_sum(*embeddings), embeddings[0].dtype
    ones = cast(apply("equal", mask, 1), "i4") if mask is not None else full(ids.shape, 0, "i4")
    result = layer_norm(total, gamma, beta, epsilon=epsilon)[0]
    return [cast(result, dtype), pick(reduce("add", ones, [1]), 1, 0), cast(total, dtype)]
