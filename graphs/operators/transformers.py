"""The fused operators that onnxruntime's exporters and optimisers put in transformers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lahar.graphs.arrays import (
    arange,
    concat,
    gather,
    insert_axis,
    matmul,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    reshape,
    take_along,
)
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.facts import decide, forbid, known_sizes
from lahar.graphs.operators.activations import gelu, swish
from lahar.graphs.operators.attention import attend, by_head, rotary_embedding, rotate, side_by_side
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.norms import layer_norm, rms_norm_with_scale
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.sizes import equal
from lahar.graphs.values import Operand, Value, apply, broadcast, cast, where

microsoft = partial(operator, domain="com.microsoft", since=1)


def _plus(x: Value, *others: Value | None) -> Value:
    return sum(filter(None, others), x)


def refuse(**options: object) -> None:
    for name, given in options.items():
        if given:
            raise UnsupportedError(f"{name} is not supported")


@microsoft("Gelu")
@microsoft("BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias), approximate="tanh")


microsoft("QuickGelu")(partial(swish, alpha=1.702))


@microsoft("FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = (move_axis(x, 0, -2) if moved else x for x, moved in [(a, transBatchA), (b, transBatchB)])
    a, b = (move_axis(x, -1, -2) if moved and x.rank > 1 else x for x, moved in [(a, transA), (b, transB)])
    return alpha * matmul(a, b)


@operator("SimplifiedLayerNormalization", since=1)
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    return rms_norm_with_scale(x, scale, axis, epsilon)


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    return [*layer_norm(total, gamma, beta, epsilon=epsilon), total]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    result, inverse = rms_norm_with_scale(total, gamma, -1, epsilon)
    return [result, inverse * 0, inverse, total]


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
    pairs = [(words, ids), (positions, position_ids or arange(ids.shape[1])), (segments, segment_ids)]
    total = _plus(*(gather(table, checked(rows, table.shape[0]), 0) for table, rows in pairs if table and rows))
    lengths = pick(reduce("add", mask or ids * 0, [1]), 1, 0)
    return [layer_norm(total, gamma, beta, epsilon=epsilon)[0], lengths, total]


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
    refuse(is_packed_batching=is_packed_batching)
    if position_ids.rank < 2:
        position_ids = reshape(position_ids, (1, 1)) + cast(arange(x.shape[-2], 2, 1), position_ids.dtype)
    heads = num_heads or int(x.shape[-1] // (2 * cosines.shape[1]))
    return rotary_embedding(
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _attend_masked(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, causal: int, filler: float, scale: float
) -> Value:
    """`mask` has each sequence's end, or its ends and then its starts, or a flag for each key or each pair."""
    keys, batch, penalty = arange(k.shape[2], 4, 3), q.shape[0], None
    if mask and mask.rank == 1:
        refuse(**{"this form of mask": not (equal(mask.shape[0], batch) or equal(mask.shape[0], 2 * batch))})
        bounds = reshape(mask, (*mask.shape, 1, 1, 1))
        starts: Operand = 0 if equal(mask.shape[0], batch) else narrow(bounds, 0, batch, batch)
        penalty = cast((keys >= narrow(bounds, 0, 0, batch)) | (keys < starts), np.float32) * filler
    elif mask:
        refuse(**{"this form of mask": mask.rank > 3})
        penalty = (
            cast(reshape(mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:])) <= 0, np.float32) * filler
        )
    visible = [keys <= arange(q.shape[2], 4, 2) + (k.shape[2] - q.shape[2])] * causal
    return side_by_side(attend(q, k, v, scale=scale, biases=[penalty, bias], visible=visible)[0])


@microsoft("Attention")
def self_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes, mixed = qkv_hidden_sizes or [int(weights.shape[1] // 3)] * 3, _plus(matmul(x, weights), bias)
    q, k, v = (by_head(narrow(mixed, 2, sum(sizes[:part]), sizes[part]), num_heads) for part in range(3))
    if past:
        k, v = concat([pick(past, 0, 0), k], 2), concat([pick(past, 0, 1), v], 2)
    result = _attend_masked(q, k, v, mask, attention_bias, unidirectional, mask_filter_value, scale)
    return [result, concat([insert_axis(k, 0), insert_axis(v, 0)], 0)] if sizes[1] == sizes[2] else [result]


@microsoft("MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts, start = [], 0
    for given in filter(None, (q, k, v)):
        # Rank 5 is several of them packed, and rank 4 is a cache that has its bias already.
        packed = [move_axis(pick(given, 3, i), 2, 1) for i in range(int(given.shape[3]))] if given.rank == 5 else []
        for part in packed or [by_head(given, num_heads) if given.rank == 3 else given]:
            size = num_heads * int(part.shape[3])
            own = (
                reshape(narrow(bias, 0, start, size), (num_heads, 1, part.shape[3]))
                if bias and given.rank != 4
                else None
            )
            parts.append(_plus(part, own))
            start += size
    q, k, v = parts
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    return [_attend_masked(q, k, v, mask, attention_bias, unidirectional, mask_filter_value, scale), k, v]


@microsoft("GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    lengths: Value,
    sizes: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *later: Value | None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Value]:
    """`lengths` is each sequence's whole length less one, and `sizes` the longest."""
    refuse(**{"a quantised or normalised cache": any(later)})
    if k and v:
        q, k, v = by_head(q, num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    else:
        heads = by_head(q, num_heads + 2 * kv_num_heads)
        q, k, v = (
            narrow(heads, 1, 0, num_heads),
            *(narrow(heads, 1, num_heads + i * kv_num_heads, kv_num_heads) for i in range(2)),
        )
    (total,), new = known_sizes(decide(sizes)[0]), q.shape[2]
    room = max(total, past_key.shape[2] if past_key else new)
    forbid((lengths < 0) | (lengths >= room), "a sequence's length is out of range")
    ends = reshape(lengths, (q.shape[0], 1, 1, 1)) + 1
    start = apply("maximum", ends - new, 0)
    times, keys = start + arange(new, 4, 2), arange(room, 4, 3)
    if do_rotary and cosines and sines:
        positions = checked(insert_axis(position_ids, 1) if position_ids else pick(times, 3, 0), cosines.shape[0])
        q, k = (
            rotate(x, gather(cosines, positions, 0), gather(sines, positions, 0), rotary_interleaved) for x in (q, k)
        )

    def cached(past: Value | None, x: Value) -> Value:
        source = arange(room, 4, 2) - start
        old = pad(past, [(0, room - past.shape[2]), (0, 0)]) if past else None
        fresh = take_along(x, broadcast(source, (*x.shape[:2], room, x.shape[3])), 2)
        return where((source >= 0) & (source < new), fresh, where(source < 0, old, 0) if old else 0)

    k, v = cached(past_key, k), cached(past_value, v)
    visible = [keys <= times, keys < ends] + [keys > times - local_window_size] * (local_window_size > 0)
    bias = attention_bias and pad(attention_bias, [(0, room - attention_bias.shape[3])])
    sink = reshape(widened(head_sink), (num_heads, 1, 1)) if head_sink else 0 if smooth_softmax == 1 else None
    return [
        side_by_side(attend(q, k, v, scale=scale, softcap=softcap, biases=[bias], visible=visible, sink=sink)[0]),
        k,
        v,
    ]
