"""GroupQueryAttention: a decoder's attention, with its rotary embedding and the update of its KV cache."""

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, full, gather, insert_axis, narrow, pad, pick, reshape, take_along
from lahar.graphs.ir.constants import known_sizes, read_back
from lahar.graphs.ir.sizes import Size, equal
from lahar.graphs.ir.values import Value, apply, broadcast, cast, present, where
from lahar.graphs.operators.attention import attend, by_head, rotate, side_by_side, with_spare_row
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft import kv_cache
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.norms import rms_norm
from lahar.graphs.operators.operands import expect

QUANTIZATIONS = "NONE", "PER_TENSOR", "PER_CHANNEL"


def split_heads(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> list[Value]:
    """Each as (batch, heads, length, size). Without k and v, q has all three packed."""
    if (k is None) != (v is None):
        raise GraphError("it needs both a key and a value, or neither")
    if kv_heads < 1 or heads % kv_heads:
        raise GraphError(f"its num_heads, {heads}, must be a multiple of its kv_num_heads, {kv_heads}")
    if k is None or v is None:
        packed = by_head(q, heads + 2 * kv_heads)
        return [narrow(packed, 1, *part) for part in [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]]
    q, k, v = by_head(q, heads), by_head(k, kv_heads), by_head(v, kv_heads)
    expect("keys", k, (q.shape[0], kv_heads, None, q.shape[3]))
    expect("values", v, k.shape)
    return [q, k, v]


def normalized(x: Value, weight: Value | None, epsilon: float) -> Value:
    """The RMS norm of each head of the queries or the keys, if they have one."""
    expect("norm weight", weight, x.shape[3:])
    return x if weight is None else cast(rms_norm(x, weight, epsilon=epsilon), x.dtype)


def angles_at(positions: Value, cosines: Value | None, sines: Value | None) -> tuple[Value, Value]:
    if cosines is None or sines is None:
        raise GraphError("do_rotary needs cos_cache and sin_cache")
    positions = checked(positions, cosines.shape[0], from_end=False)
    return gather(cosines, positions, 0), gather(sines, positions, 0)


def _positions(position_ids: Value, length: Size, total: Size) -> Value:
    """The position ids as (batch, 1, length). In a first prompt, every sequence counts up from the very first id."""
    if position_ids.shape[1] < length:
        raise GraphError("it has fewer position ids than queries")
    if equal(length, total):
        first = narrow(narrow(position_ids, 0, 0, 1), 1, 0, 1)
        return first + cast(arange(length, 3, 2), position_ids.dtype)
    return insert_axis(narrow(position_ids, 1, 0, length), 1)


def _visible(keys: Value, queries: Value, end: Value, causal: int, window: int) -> Value:
    """Whether the query at each position sees the key at each. As one mask, it takes one of a kernel's bindings."""
    earlier = keys < (apply("minimum", end, queries + 1) if causal else end)
    return earlier & (keys > queries - window) if window >= 0 else earlier


def _bias_of_rows(bias: Value, total: Size, rows: Size, evicted: Value | None) -> Value:
    """The bias has a column for each position. This takes those of the cache's rows."""
    if bias.shape[3] < total:
        raise GraphError("its attention_bias is shorter than its total_sequence_length")
    if evicted is None:
        return pad(bias, [(0, rows - bias.shape[3])])
    bias = broadcast(bias, (evicted.shape[0], *bias.shape[1:]))
    return take_along(bias, broadcast(evicted + arange(rows, 4, 3), (*bias.shape[:3], rows)), 3)


@microsoft(
    "GroupQueryAttention",
    choices={
        "qk_output": range(3),
        "k_quant_type": QUANTIZATIONS,
        "v_quant_type": QUANTIZATIONS,
        "sliding_window_cache": range(2),
    },
    unsupported_inputs={16: "query_seqlens"},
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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    *,
    outputs: int,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    """`lengths` is each sequence's length less one, new tokens included, and `sizes` the longest one.

    The past may be longer than that, as a buffer of fixed capacity is. Empty keys and values append nothing, so that a
    layer can attend over another layer's cache.
    """
    if (past_key is None) != (past_value is None) or (q_norm_weight is None) != (k_norm_weight is None):
        raise GraphError("it needs a past value for its past key, and a k_norm_weight for its q_norm_weight")
    if sliding_window_cache and (past_key is None or local_window_size < 1 or not causal or qk_output):
        raise GraphError("sliding_window_cache needs a past, a local_window_size, causal=1 and qk_output=0")
    pasts, bits = present([past_key, past_value]), kv_cache_bit_width
    is_quantized = (k_quant_type, v_quant_type) != ("NONE", "NONE")
    kv_cache.check_codes(past_key, is_quantized, bits)
    expect("cos_cache", cosines, (None, None))
    expect("sin_cache", sines, (None, None) if cosines is None else cosines.shape)
    expect("head_sink", head_sink, [num_heads])
    q, k, v = split_heads(q, k, v, num_heads, kv_num_heads)
    batch, _, length, size = q.shape
    if pasts:
        expect("past key", past_key, (batch, kv_num_heads, None, size * bits // 8 if is_quantized else size))
        expect("past value", past_value, pasts[0].shape)
    (total,), appends = known_sizes(read_back(sizes)[0]), equal(k.shape[2], length)
    if not (appends or (equal(k.shape[2], 0) and pasts and not sliding_window_cache)):
        raise GraphError("it needs a key and a value for each query, or else none and a past that does not slide")
    end = reshape(lengths, (batch, 1, 1, 1)) + 1
    start = apply("maximum", end - length, 0)
    queries = start + arange(length, 4, 2)

    q = normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = _positions(position_ids, length, total) if position_ids is not None else pick(queries, 3, 0)
        angles = angles_at(positions, cosines, sines)
        q, k = rotate(q, *angles, rotary_interleaved), rotate(k, *angles, rotary_interleaved) if appends else k

    kinds = [(k_scale, k_quant_type), (v_scale, v_quant_type)] * is_quantized
    scales = [kv_cache.scales_by_head(*kind, kv_num_heads, size) for kind in kinds]
    news = [kv_cache.quantized(x, own, bits) for x, own in zip((k, v), scales, strict=False)] or [k, v]
    if news[0].dtype != (pasts or news)[0].dtype or len({x.dtype for x in pasts}) > 1:
        raise GraphError(f"its past key and its past value must both be {news[0].dtype}")
    if sliding_window_cache:
        cache = kv_cache.sliding_cache(pasts, news, start, end, total, local_window_size)
    else:
        cache = kv_cache.full_cache(pasts, news, start if appends else end, end, total)
    sink = head_sink if head_sink is not None else full([num_heads], 0, q.dtype) if smooth_softmax == 1 else None
    # A token that has been appended sees all the rows in its window. It needs no mask, and reads no other rows.
    window, stored = local_window_size, cache.attended
    if unmasked := cache.is_appended and length == 1 and window != 0 and attention_bias is None and outputs < 4:
        stored = [kv_cache.last_rows(x, window) if window > 0 else x for x in stored]
    stored = stored if sink is None else list(map(with_spare_row, stored))
    k, v = [kv_cache.dequantized(*pair, bits) for pair in zip(stored, scales, strict=False)] or stored

    if cache.evicted is not None:
        queries, end = queries - cache.evicted, end - cache.evicted
    visible = _visible(arange(k.shape[2], 4, 3), queries, end, causal, window)
    bias = None if attention_bias is None else _bias_of_rows(attention_bias, total, k.shape[2], cache.evicted)
    result, _, _, scores, weights = attend(
        q, k, v, scale=scale or None, softcap=softcap, biases=[bias], visible=[] if unmasked else [visible], sink=sink
    )
    if outputs < 4 or sliding_window_cache:
        return [side_by_side(result), *cache.present]
    shown = weights if qk_output == 2 else where(visible, scores, 0)
    return [side_by_side(result), *cache.present, narrow(shown, 3, 0, total)]
