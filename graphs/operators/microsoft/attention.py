"""Attention and MultiHeadAttention, with the forms of mask that they share."""

from collections.abc import Sequence

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, concat, full, insert_axis, matmul, move_axis, narrow, pick, reshape
from lahar.graphs.ir.sizes import Size, equal
from lahar.graphs.ir.values import Value, cast, describe, present, where
from lahar.graphs.operators.attention import attend, by_head, side_by_side
from lahar.graphs.operators.microsoft.domain import microsoft, wide_sum
from lahar.graphs.operators.operands import expect

LOWEST = float(np.finfo(np.float32).min)


def _masked_keys(mask: Value, batch: Size, length: Size) -> Value:
    """True where a key is masked, in a shape that broadcasts to (batch, heads, queries, keys).

    A vector has each sequence's end, which its start may follow. Other masks have a flag for each key, or for each
    query and key, that is positive if the key counts.
    """
    if mask.rank in (2, 3):
        return reshape(mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:])) <= 0
    if mask.rank != 1 or not any(equal(mask.shape[0], size) for size in (batch, 2 * batch, 3 * batch + 2)):
        raise GraphError(f"a mask of shape {describe(mask.shape)} does not fit a batch of {describe((batch,))}")
    keys, bounds = arange(length, 4, 3), reshape(mask, (*mask.shape, 1, 1, 1))
    masked = keys >= narrow(bounds, 0, 0, batch)
    return masked | (keys < narrow(bounds, 0, batch, batch)) if equal(mask.shape[0], 2 * batch) else masked


def _mask_bias(q: Value, k: Value, mask: Value | None, filler: float, past: Size, causal: int) -> Value | None:
    """What is added to the scores: `filler` for a masked key, and the lowest float for one after its query.

    It is selected, not multiplied, because `filler` may be infinite. The last query sees every key, even where there
    are more new keys than queries.
    """
    bias = full((), 0, np.float32)
    if mask is not None:
        bias = where(_masked_keys(mask, q.shape[0], k.shape[2]), filler, bias)
    if causal:
        queries = arange(q.shape[2], 4, 2)
        bias = where((arange(k.shape[2], 4, 3) > queries + past) & (queries + 1 < q.shape[2]), LOWEST, bias)
    return bias if mask is not None or causal else None


def _appended(past: Value | None, new: Value) -> Value:
    return concat([past, cast(new, past.dtype)], 2) if past is not None else new


@microsoft("Attention", only={"do_rotary": 0, "past_present_share_buffer": 0})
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
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Projects x to queries, keys and values with one matmul. `past` stacks the KV cache's keys and values."""
    expect("weights", weights, (None, sum(qkv_hidden_sizes) or None))
    expect("bias", bias, weights.shape[1:])
    mixed, options = wide_sum(matmul(x, weights), bias), (num_heads, mask_filter_value, scale, unidirectional)
    return [
        cast(y, x.dtype) for y in attend_to_projections(mixed, qkv_hidden_sizes, mask, past, attention_bias, *options)
    ]


def attend_to_projections(
    mixed: Value,
    sizes: Sequence[int],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    heads: int,
    filler: float,
    scale: float,
    causal: int,
) -> list[Value]:
    """`mixed` has the queries, keys and values side by side, by default with equal sizes."""
    sizes = sizes or [int(mixed.shape[-1] // 3)] * 3
    expect("projections", mixed, (None, None, sum(sizes)))
    expect("past", past, (2, mixed.shape[0], heads, None, sizes[1] // heads))
    q, k, v = (by_head(narrow(mixed, 2, sum(sizes[:part]), sizes[part]), heads) for part in range(3))
    k, v = (_appended(None if past is None else pick(past, 0, part), new) for part, new in enumerate((k, v)))
    mask_bias = _mask_bias(q, k, mask, filler, past.shape[3] if past is not None else 0, causal)
    result = side_by_side(attend(q, k, v, scale=scale or None, biases=[mask_bias, bias])[0])
    return [result, concat([insert_axis(k, 0), insert_axis(v, 0)], 0)] if sizes[1] == sizes[2] else [result]


def biased_heads(inputs: Sequence[Value], bias: Value | None, heads: int) -> list[Value]:
    """Queries, keys and values as (batch, heads, length, size), each with its part of the bias.

    An input of rank 5 has several of them packed. One of rank 4 is a KV cache, which has its bias already.
    """
    parts = []
    for given in inputs:
        packed = [move_axis(pick(given, 3, i), 2, 1) for i in range(int(given.shape[3]))] if given.rank == 5 else []
        for part in packed or [by_head(given, heads) if given.rank == 3 else given]:
            expect("queries, keys and values", part, (None, heads, None, None))
            parts.append((part, heads * int(part.shape[3]), given.rank == 4))
    expect("bias", bias, [sum(size for _, size, _ in parts)])
    results, start = [], 0
    for part, size, is_cache in parts:
        own = None if bias is None or is_cache else reshape(narrow(bias, 0, start, size), (heads, 1, part.shape[3]))
        results.append(part if own is None else wide_sum(part, own))
        start += size
    return results


@microsoft("MultiHeadAttention", unsupported_inputs={8: "past_sequence_length", 9: "cache_indirection"})
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    if (past_key is None) != (past_value is None):
        raise GraphError("it needs both a past key and a past value, or neither")
    dtype, (q, k, v) = q.dtype, biased_heads(present((q, k, v)), bias, num_heads)
    k, v = _appended(past_key, k), _appended(past_value, v)
    mask_bias = _mask_bias(
        q, k, mask, mask_filter_value, past_key.shape[2] if past_key is not None else 0, unidirectional
    )
    result, _, _, scores, _ = attend(q, k, v, scale=scale or None, biases=[mask_bias, attention_bias])
    return [cast(x, dtype) for x in (side_by_side(result), k, v, scores)]
