"""Linear attention, and the short causal convolution that comes before it. Each carries a state of a fixed size."""

import math
from dataclasses import replace
from functools import reduce

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    concat,
    copy,
    full,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    pick,
    repeat,
    reshape,
    split_axis,
    transpose,
)
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import LinearAttention
from lahar.graphs.ir.sizes import Size, equal, minimum
from lahar.graphs.ir.values import Value, apply, broadcast, cast, describe, make, present
from lahar.graphs.operators.activations import swish
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.windows import convolution

UPDATE_RULES = {"update_rule": ("linear", "gated", "delta", "gated_delta")}
CONVOLUTION_ACTIVATIONS = {"activation": ("none", "silu", "swish")}

MOST_TAPS = 8
"""A convolution with no more is written out as a sum. That is elementwise, so it wastes nothing on a single token."""


def split_heads(name: str, x: Value, heads: Size) -> Value:
    """(batch, tokens, heads * size) as (batch, tokens, heads, size)."""
    expect(name, x, [None] * 3)
    if heads < 1 or x.shape[2] < 1 or not equal(x.shape[2] % heads, 0):
        raise GraphError(f"the shape of its {name}, {describe(x.shape)}, does not hold {int(heads)} heads")
    return split_axis(x, 2, int(heads), int(x.shape[2] // heads))


def gates_of(update_rule: str, decay: Value | None, beta: Value | None) -> tuple[Value | None, Value | None]:
    """The decay and beta, each only if the rule uses it."""
    if ("gated" in update_rule and decay is None) or ("delta" in update_rule and beta is None):
        raise GraphError(f"its update_rule, {update_rule!r}, needs a decay if it is gated and a beta if it is delta")
    return decay if "gated" in update_rule else None, beta if "delta" in update_rule else None


def packed_gates(
    update_rule: str, decay: Value | None, beta: Value | None, k: Value, v: Value
) -> tuple[Value | None, Value | None]:
    """As `gates_of`, from three axes to the four of the keys and values."""
    (decay, beta), (batch, tokens, heads, _) = gates_of(update_rule, decay, beta), v.shape
    expect("decay", decay, (batch, tokens, heads), (batch, tokens, heads * k.shape[3]))
    expect("beta", beta, (batch, tokens, heads), (batch, tokens, 1))
    return None if decay is None else split_heads("decay", decay, heads), None if beta is None else insert_axis(beta, 3)


def attend_linearly(
    q: Value,
    k: Value,
    v: Value,
    past: Value | None,
    decay: Value | None,
    beta: Value | None,
    *,
    scale: float,
    window: int | None = 1,
    transposed: bool = False,
) -> tuple[Value, Value]:
    """The result, and the states after the last `window` tokens or after all, along a new second axis. Both are fp32.

    All but `past` are (batch, tokens, heads, size), and the decay is a logarithm. Each head of the values has a state.
    Neighbouring states may share a head of queries or keys, and neighbouring queries a state. A window's last slot is
    always the final state, and those before the first token are zeros.
    """
    (batch, tokens, heads, width), size = v.shape, int(k.shape[3])
    expect("queries", q, (batch, tokens, None, size))
    expect("keys", k, (batch, tokens, None, size))
    heads, width, query_heads, key_heads = int(heads), int(width), int(q.shape[2]), int(k.shape[2])
    if 0 in (heads, width, size, query_heads, key_heads):
        raise GraphError("its heads cannot be empty")
    if heads % key_heads or (heads % query_heads and query_heads % heads):
        raise GraphError(f"{heads} heads of values cannot go with {query_heads} of queries and {key_heads} of keys")
    shape = (batch, heads, width, size) if transposed else (batch, heads, size, width)
    expect("past", past, shape)
    state = full(shape, 0, "f4") if past is None else reshape(cast(past, "f4"), shape)
    if equal(tokens, 0):
        result = full((batch, tokens, max(heads, query_heads), width), 0, "f4")
        return result, _in_window(narrow(insert_axis(state, 1), 1, 0, int(window is not None)), window)

    def for_each_state(x: Value, own_heads: int, length: int) -> Value:
        """Sizes take one form in all operands, which they need not have had in the graph."""
        x = reshape(cast(x, "f4"), (batch, tokens, own_heads, length))
        return repeat(x, 2, heads // own_heads) if own_heads < heads else x

    series = [
        for_each_state(q, min(query_heads, heads), max(query_heads // heads, 1) * size),
        for_each_state(k, key_heads, size),
        for_each_state(v, heads, width),
    ]
    factors = None if decay is None else apply("exp", cast(decay, "f4"))
    series += [broadcast(cast(x, "f4"), (batch, tokens, heads, int(x.shape[3]))) for x in present([factors, beta])]
    keep = tokens if window is None else 1 if window == 1 else minimum(tokens, window)
    primitive = LinearAttention(decay is not None, beta is not None, scale or 1 / math.sqrt(size), keep, transposed)
    result, states = (make(replace(primitive, output=output), [state, *series]) for output in range(2))
    return reshape(result, (batch, tokens, max(heads, query_heads), width)), _in_window(states, window)


def _in_window(states: Value, window: int | None) -> Value:
    return states if window is None else pad(states, [(window - states.shape[1], 0), *[(0, 0)] * 3])


@operator("LinearAttention", since=27, choices=UPDATE_RULES)
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    if q_num_heads != kv_num_heads if v_num_heads else q_num_heads < kv_num_heads:
        raise GraphError("its q_num_heads must be a multiple of its kv_num_heads, and equal to it with v_num_heads")
    queries, keys = split_heads("queries", q, q_num_heads), split_heads("keys", k, kv_num_heads)
    values = split_heads("values", v, v_num_heads or kv_num_heads)
    operands = queries, keys, values, past, *packed_gates(update_rule, decay, beta, keys, values)
    result, last = attend_linearly(*operands, scale=scale)
    _, every = attend_linearly(*operands, scale=scale, window=None)
    kept = q.dtype if past is None else past.dtype
    return [cast(merge_axes(result, 2, 4), q.dtype), cast(pick(last, 1, 0), kept), cast(every, kept)]


def convolve_causally(
    x: Value, filters: Value, bias: Value | None, past: Value | None, activation: str, dilation: int
) -> tuple[Value, Value]:
    """The result, and the past with x after it. All three are (batch, channels, time)."""
    expect("filters", filters, (None, 1, None))
    expect("bias", bias, filters.shape[:1])
    if dilation < 1 or filters.shape[2] < 1:
        raise GraphError("its dilation and the length of its filters must be at least 1")
    expect("input", x, (None, None, None))
    expect("filters", filters, (x.shape[1], 1, None))
    history = (filters.shape[2] - 1) * dilation
    expect("past", past, (*x.shape[:2], history))
    whole = concat([past, x], 2) if past is not None else pad(x, [(history, 0)])
    if fastest_axis(x) == 1:  # As a matmul leaves it. The past, which comes first, would set another order.
        whole = move_axis(copy(move_axis(whole, 1, 2)), 2, 1)
    if (taps := int(filters.shape[2])) > MOST_TAPS:
        result = convolution(widened(whole), widened(filters), dilations=[dilation], group=int(x.shape[1]))
    else:
        weights = move_axis(copy(transpose(widened(filters), (2, 1, 0))), 2, 1)
        terms = (widened(narrow(whole, 2, n * dilation, x.shape[2])) * narrow(weights, 0, n, 1) for n in range(taps))
        result = reduce(Value.__add__, terms)
    result = result if bias is None else result + insert_axis(widened(bias), 1)
    return cast(result if activation == "none" else swish(result), x.dtype), whole


@operator("CausalConvWithState", since=27, choices=CONVOLUTION_ACTIVATIONS)
def causal_convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    result, whole = convolve_causally(x, filters, bias, past, activation, dilation)
    return [result, narrow(whole, 2, x.shape[2], whole.shape[2] - x.shape[2])]
