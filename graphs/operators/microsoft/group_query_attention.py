"""GroupQueryAttention: a decoder's attention, with its rotary embedding and the update of its KV cache."""

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, concat, gather, insert_axis, narrow, pad, pick, reshape, take_along
from lahar.graphs.ir.constants import decide, forbid, known_sizes, may_assume_appending
from lahar.graphs.ir.sizes import Size, equal
from lahar.graphs.ir.values import Value, apply, broadcast, cast, present, where
from lahar.graphs.operators.attention import attend, by_head, rotate, side_by_side
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened


def _split_heads(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> list[Value]:
    """Each as (batch, heads, length, size). Without k and v, q has all three packed."""
    if k is not None and v is not None:
        return [by_head(q, heads), by_head(k, kv_heads), by_head(v, kv_heads)]
    packed = by_head(q, heads + 2 * kv_heads)
    return [narrow(packed, 1, *part) for part in [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]]


def _positions(position_ids: Value, length: Size, total: Size) -> Value:
    """The position ids as (batch, 1, length). In a first prompt, every sequence counts up from the very first id."""
    if position_ids.shape[1] < length:
        raise GraphError("it has fewer position ids than queries")
    if equal(length, total):
        first = narrow(narrow(position_ids, 0, 0, 1), 1, 0, 1)
        return first + cast(arange(length, 3, 2), position_ids.dtype)
    return insert_axis(narrow(position_ids, 1, 0, length), 1)


def _updated_cache(past: Value | None, new: Value, start: Value, capacity: Size) -> Value:
    """Each sequence's past up to its `start`, then the new rows, then zeros."""
    source = arange(capacity, 4, 2) - start
    kept = where(source < 0, pad(past, [(0, capacity - past.shape[2]), (0, 0)]), 0) if past is not None else 0
    rows = take_along(new, broadcast(source, (*new.shape[:2], capacity, new.shape[3])), 2)
    return where((source >= 0) & (source < new.shape[2]), rows, kept)


@microsoft(
    "GroupQueryAttention",
    only={"k_quant_type": "NONE", "v_quant_type": "NONE", "sliding_window_cache": 0},
    choices={"qk_output": range(3)},
    unsupported_inputs=dict(enumerate(["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"], 12)),
)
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
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Value]:
    """`lengths` is each sequence's length less one, new tokens included, and `sizes` the longest one.

    The past may be longer than that, as a buffer of fixed capacity is. Empty keys and values append nothing, so that a
    layer can attend over another layer's cache. The epsilons and the bit width concern only unsupported inputs.
    """
    if (k is None) != (v is None) or (past_key is None) != (past_value is None):
        raise GraphError("it needs a value for its key, and a past value for its past key")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise GraphError(f"its num_heads, {num_heads}, must be a multiple of its kv_num_heads, {kv_num_heads}")
    expect("cos_cache", cosines, (None, None))
    expect("sin_cache", sines, (None, None) if cosines is None else cosines.shape)
    expect("head_sink", head_sink, [num_heads])
    q, k, v = _split_heads(q, k, v, num_heads, kv_num_heads)
    batch, _, _, size = q.shape
    expect("keys", k, (batch, kv_num_heads, None, size))
    expect("values", v, k.shape)
    if past_key is not None:
        expect("past key", past_key, (batch, kv_num_heads, None, size))
        expect("past value", past_value, past_key.shape)
    (total,), length = known_sizes(decide(sizes)[0]), q.shape[2]
    appends = equal(k.shape[2], length)
    if not appends and not (equal(k.shape[2], 0) and past_key is not None and past_value is not None):
        raise GraphError("it needs a key and a value for each query, or else none and a past")
    capacity = max(total, past_key.shape[2] if past_key is not None else length)
    forbid((lengths < 0) | (lengths >= capacity), "a sequence's length is out of range")
    ends = reshape(lengths, (q.shape[0], 1, 1, 1)) + 1
    start = apply("maximum", ends - length, 0)
    pasts = present([past_key, past_value])
    grows = appends and len(pasts) == 2 and all(equal(past.shape[2] + length, capacity) for past in pasts)
    capacity = pasts[0].shape[2] + length if grows else capacity
    queries, keys = start + arange(length, 4, 2), arange(capacity, 4, 3)

    if do_rotary:
        if cosines is None or sines is None:
            raise GraphError("do_rotary needs cos_cache and sin_cache")
        positions = _positions(position_ids, length, total) if position_ids is not None else pick(queries, 3, 0)
        positions = checked(positions, cosines.shape[0], from_end=False)
        angles = gather(cosines, positions, 0), gather(sines, positions, 0)
        q, k = rotate(q, *angles, rotary_interleaved), rotate(k, *angles, rotary_interleaved) if appends else k
    if grows and may_assume_appending(start < pasts[0].shape[2]):  # Only a padded sequence starts before the end.
        k, v = concat([pasts[0], k], 2), concat([pasts[1], v], 2)
    else:
        kept = start if appends else ends
        k, v = _updated_cache(past_key, k, kept, capacity), _updated_cache(past_value, v, kept, capacity)

    visible = [keys < ends, *[keys <= queries] * bool(causal)]
    visible += [keys > queries - local_window_size] * (local_window_size >= 0)
    if attention_bias is not None and attention_bias.shape[3] < total:
        raise GraphError("its attention_bias is shorter than its total_sequence_length")
    bias = None if attention_bias is None else pad(attention_bias, [(0, capacity - attention_bias.shape[3])])
    sink = (
        reshape(widened(head_sink), (num_heads, 1, 1)) if head_sink is not None else 0 if smooth_softmax == 1 else None
    )
    result, _, _, scores, weights = attend(
        q, k, v, scale=scale or None, softcap=softcap, biases=[bias], visible=visible, sink=sink
    )
    for condition in visible:
        scores = where(condition, scores, 0)
    return [side_by_side(result), k, v, narrow(weights if qk_output == 2 else scores, 3, 0, total)]
