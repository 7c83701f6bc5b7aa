"""Attention over sequences that lie end to end along one axis of tokens, with no padding.

tokens    [ a0 | b0 | b1 | c0 | c1 | c2 ]        bounds = [0, 1, 3, 6]
"""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    gather,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pick,
    reshape,
    scatter,
    search,
)
from lahar.graphs.ir.constants import fail_if
from lahar.graphs.ir.primitives import PoolRows
from lahar.graphs.ir.sizes import Size, minimum
from lahar.graphs.ir.values import Value, apply, broadcast, cast, make, present, where
from lahar.graphs.operators.attention import attend, rotate, side_by_side
from lahar.graphs.operators.microsoft.attention import biased_heads
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.microsoft.group_query_attention import angles_at, normalized, split_heads
from lahar.graphs.operators.operands import expect


def _locate(bounds: Value, tokens: Size) -> tuple[Value, Value, Value]:
    """Each sequence's length, and for each token its sequence and its place in that."""
    bounds, batch, token = cast(bounds, np.int32), bounds.shape[0] - 1, arange(tokens)
    ends = narrow(bounds, 0, 1, batch)
    lengths = ends - narrow(bounds, 0, 0, batch)
    first, last = pick(bounds, 0, 0), pick(bounds, 0, batch)
    for fault in (lengths < 0, cast(first | (last - tokens), bool)):
        fail_if(fault, "its cumulative_sequence_length must rise from 0 to the number of tokens")
    sequences = search(lambda number: gather(ends, number, 0) <= token, token * 0, batch, batch)
    return lengths, sequences, token - gather(bounds, sequences, 0)


@microsoft("PackedMultiHeadAttention")
def packed_multi_head_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    bias: Value | None,
    token_offset: Value,
    bounds: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Value:
    """The sequences are padded to the shape of `token_offset`, whose contents follow from `bounds` and are not read.

    So the work is that of a padded batch, and many short sequences cost far less than one long one.
    """
    expect("token_offset", token_offset, (None, None))
    expect("query", q, (None, num_heads, 3, None) if k is None and v is None else (None, None))
    (batch, longest), tokens = token_offset.shape, q.shape[0]
    expect("cumulative_sequence_length", bounds, [batch + 1])
    expect("key", k, q.shape)
    expect("value", v, (tokens, None))
    if (k is None) != (v is None):
        raise GraphError("it needs both a key and a value, or neither")
    lengths, sequences, places = _locate(bounds, tokens)
    fail_if(lengths > longest, "a sequence is longer than token_offset has room for")

    # Padding repeats a sequence's last token, so that no other sequence's NaN can reach it.
    lengths, starts = (insert_axis(narrow(cast(x, np.int32), 0, 0, batch), 1) for x in (lengths, bounds))
    rows = starts + apply("minimum", arange(longest), lengths - 1)
    queries, keys, values = biased_heads([gather(x, rows, 0) for x in present((q, k, v))], bias, num_heads)
    visible = arange(longest) < reshape(lengths, (batch, 1, 1, 1))
    result = attend(queries, keys, values, scale=scale or None, biases=[attention_bias], visible=[visible])[0]
    return cast(gather(merge_axes(side_by_side(result), 0, 2), sequences * longest + places, 0), q.dtype)


@microsoft(
    "PagedAttention",
    only={
        "k_cache_dtype": "",
        "v_cache_dtype": "",
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_layout": "SEPARATE",
        "rotary_offset": 0,
        "v_head_size": 0,
    },
    unsupported_inputs={10: "slot_mapping", 14: "k_scale", 15: "v_scale"},
)
def paged_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    key_cache: Value,
    value_cache: Value,
    bounds: Value,
    past_lengths: Value,
    block_table: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    head_sink: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    metadata: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    is_causal: int = 1,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> list[Value]:
    """The caches are blocks of slots, and `block_table` lists each sequence's blocks, with -1 for none.

    Each token is a batch by itself, which reads its sequence's slots in place. `metadata` only bounds the lengths.
    """
    expect("head_sink", head_sink, [num_heads])
    expect("query", q, (None, None))
    k, v = (None if x is None else insert_axis(x, 1) for x in (k, v))
    q, k, v = split_heads(insert_axis(q, 1), k, v, num_heads, kv_num_heads)
    tokens, _, _, size = q.shape
    expect("key cache", key_cache, (None, None, kv_num_heads, size))
    expect("value cache", value_cache, key_cache.shape)
    expect("block_table", block_table, (None, None))
    (batch, pages), (blocks, block, *_) = block_table.shape, key_cache.shape
    expect("cumulative_sequence_length", bounds, [batch + 1])
    expect("past_seqlens", past_lengths, [batch])
    lengths, sequences, places = _locate(bounds, tokens)
    table, before = cast(block_table, np.int32), cast(past_lengths, np.int32)
    fail_if((before < 0) | (before > pages * block - lengths), "a sequence's length is out of range")
    fail_if((table < -1) | (table >= blocks), "its block_table names a block that the cache does not have")
    positions = insert_axis(gather(before, sequences, 0) + places, 1)

    q, k = normalized(q, q_norm_weight, qk_norm_epsilon), normalized(k, k_norm_weight, qk_norm_epsilon)
    if do_rotary:
        angles = angles_at(insert_axis(positions, 1), cosines, sines)
        q, k = rotate(q, *angles, rotary_interleaved), rotate(k, *angles, rotary_interleaved)

    def slots(at: Value) -> Value:
        """Where each token's sequence keeps these positions. The slot is negative if its block is not mapped."""
        page = gather(merge_axes(table, 0, 2), insert_axis(sequences, 1) * pages + at / block, 0)
        return page * block + apply("fmod", at, block)

    written = broadcast(insert_axis(slots(positions), 2), (tokens, kv_num_heads, size))
    caches = [
        scatter(merge_axes(cache, 0, 2), written, pick(new, 2, 0), 0)
        for cache, new in ((key_cache, k), (value_cache, v))
    ]

    # A window reads only its own slots, so its blocks may be a ring that the table repeats.
    end = positions + 1 if is_causal else insert_axis(gather(before + lengths, sequences, 0), 1)
    first = apply("maximum", positions + 1 - local_window_size, 0) if local_window_size > 0 else 0
    most = minimum(pages * block, local_window_size) if is_causal and local_window_size > 0 else pages * block
    keys = first + arange(most + (head_sink is not None), 2, 1)
    read = slots(keys)
    visible = (keys < end) & (read >= 0)
    k, v = (move_axis(make(PoolRows(0), [cache, read]), 1, 2) for cache in caches)
    v = where(reshape(visible, (tokens, 1, keys.shape[1], 1)), v, 0)
    masks = [reshape(visible, (tokens, 1, 1, keys.shape[1]))]
    result = attend(q, k, v, scale=scale or None, softcap=softcap, visible=masks, sink=head_sink)[0]
    return [pick(side_by_side(result), 1, 0), *(reshape(cache, key_cache.shape) for cache in caches)]
