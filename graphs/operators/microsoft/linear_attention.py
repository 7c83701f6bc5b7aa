"""Linear attention as onnxruntime has it, with the convolution, the gates and the norm that go around it."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    full,
    gather,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    reshape,
    search,
    split_axis,
)
from lahar.graphs.ir.constants import fail_if, known_sizes
from lahar.graphs.ir.primitives import Walk
from lahar.graphs.ir.sizes import Size, equal, minimum
from lahar.graphs.ir.values import Value, apply, cast, describe, view, where
from lahar.graphs.operators.activations import sigmoid, softplus, swish
from lahar.graphs.operators.linear_attention import (
    CONVOLUTION_ACTIVATIONS,
    UPDATE_RULES,
    attend_linearly,
    convolve_causally,
    gates_of,
    packed_gates,
    split_heads,
)
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.norms import rms_norm_with_scale
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened

WINDOWS = {"state_window": range(9)}
"""With a window, a state has a first axis more, for what it was after each of so many last tokens."""

SMALLEST_NORM = 1e-6
"""GatedDeltaNet adds the square of this to a head's squared length."""


def _latest(past: Value | None, window: int) -> Value | None:
    if past is None or not window:
        return past
    expect("past", past, (window, *[None] * (past.rank - 1)))
    return pick(past, 0, window - 1)


@microsoft("LinearAttention", choices=UPDATE_RULES | WINDOWS)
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
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """Unlike ONNX's, it may have fewer heads of queries than of values. The keys' heads follow from their shape."""
    queries, values = split_heads("queries", q, q_num_heads), split_heads("values", v, kv_num_heads)
    expect("keys", k, [None] * 3)
    size = queries.shape[3]
    expect("keys", k, (None, None, max(k.shape[2] // size, 1) * size))
    keys = split_heads("keys", k, k.shape[2] // size)
    gates = packed_gates(update_rule, decay, beta, keys, values)
    result, states = attend_linearly(
        queries, keys, values, _latest(past, state_window), *gates, scale=scale, window=state_window or 1
    )
    states = move_axis(states, 1, 0) if state_window else pick(states, 1, 0)
    return [cast(merge_axes(result, 2, 4), q.dtype), cast(states, q.dtype if past is None else past.dtype)]


@microsoft(
    "GatedDeltaNet",
    only={"state_update_capacity": 0},
    unsupported_inputs={9: "capture_count", 10: "state_update_active"},
    choices=UPDATE_RULES
    | {"gate_activation": ("none", "softplus", "qwen", "sigmoid", "kda"), "beta_activation": ("none", "sigmoid")},
)
def gated_delta_net(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    offsets: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    past: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """Tokens have the axes (batch, tokens), or one axis with each sequence after the other. A state has a row for each
    element of a value, where LinearAttention's has one for each element of a key.
    """
    (decay, beta), dtype = gates_of(update_rule, decay, beta), q.dtype
    expect("past", past, [None] * 4)
    q, k, v = map(widened, _unpacked(q, k, v, past))
    expect("queries", q, [None] * 3, *[[None] * 4] * (offsets is None))
    expect("keys", k, q.shape)
    expect("values", v, (*q.shape[:-2], None, None))
    expect("decay", decay, v.shape[:-1], (*v.shape[:-1], k.shape[-1]))
    expect("beta", beta, v.shape[:-1])
    if qk_l2_norm:
        q, k = (x / apply("sqrt", reduce("add", x * x, [-1]) + SMALLEST_NORM**2) for x in (q, k))
    if decay is not None:
        decay = widened(decay if decay.rank == v.rank else insert_axis(decay, -1))
        decay = _log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None:
        beta = insert_axis(sigmoid(widened(beta)) if beta_activation == "sigmoid" else beta, -1)

    tokens = _Uniform(q, past) if offsets is None else _Ragged(q, offsets)
    q, k, v = map(tokens.by_sequence, (q, k, v))
    decay, beta = (None if x is None else tokens.by_sequence(x) for x in (decay, beta))
    result, states = attend_linearly(q, k, v, past, decay, beta, scale=scale, transposed=True)
    return [cast(tokens.as_given(result), dtype), pick(states, 1, 0), full((states.shape[0], 0), 0, "f4")]


def _unpacked(q: Value, k: Value | None, v: Value | None, past: Value | None) -> list[Value]:
    """Without keys and values, `q` holds all three, and the state's shape tells how they are divided."""
    if k is not None and v is not None:
        return [q, k, v]
    if k is not None or v is not None or past is None:
        raise GraphError("it needs both keys and values, or else packed queries and an initial state")
    heads, width, size = map(int, past.shape[1:])
    key_heads, rest = divmod(int(q.shape[-1]) - heads * width, 2 * size)
    if key_heads < 1 or rest:
        raise GraphError(f"its packed queries, {describe(q.shape)}, do not fit its state, {describe(past.shape)}")
    parts = (0, key_heads, size), (key_heads * size, key_heads, size), (2 * key_heads * size, heads, width)
    return [split_axis(narrow(q, -1, start, count * each), -1, count, each) for start, count, each in parts]


def _log_decay(raw: Value, a_log: Value | None, bias: Value | None, activation: str, lowest: float) -> Value:
    if activation == "none":
        return raw
    if a_log is None or bias is None:
        raise GraphError(f"its gate_activation, {activation!r}, needs a_log and dt_bias")
    heads, size = raw.shape[-2:]
    expect("a_log", a_log, [heads])
    expect("dt_bias", bias, [heads], [heads, size], [heads * size])
    rate = apply("exp", insert_axis(a_log, 1))
    shifted = raw + reshape(bias, (heads, 1 if equal(bias.count, heads) else size))
    return -rate * softplus(shifted) if activation in ("softplus", "qwen") else lowest * sigmoid(rate * shifted)


class _Uniform:
    """Sequences of one length. If their tokens share an axis, the state tells how many sequences there are."""

    def __init__(self, q: Value, past: Value | None) -> None:
        self._given = self._axes = q.shape[:-2]
        if q.rank == 3:
            if past is None or past.shape[0] < 1 or not equal(q.shape[0] % past.shape[0], 0):
                raise GraphError("without cu_seqlens, it needs an initial state whose batch divides its tokens")
            self._axes = past.shape[0], q.shape[0] // past.shape[0]

    def by_sequence(self, x: Value) -> Value:
        return reshape(x, (*self._axes, *x.shape[-2:]))

    def as_given(self, x: Value) -> Value:
        return reshape(x, (*self._given, *x.shape[-2:]))


class _Ragged:
    """Sequences that lie between `offsets`. Each is filled up to the longest with zeros, which change no state."""

    def __init__(self, q: Value, offsets: Value) -> None:
        expect("cu_seqlens", offsets, [None])
        self._total, self._batch = q.shape[0], offsets.shape[0] - 1
        if self._batch < 1:
            raise GraphError("its cu_seqlens must have at least two elements")
        self._starts, self._ends = (narrow(offsets, 0, first, self._batch) for first in range(2))
        falls = pick(reduce("maximum", cast(self._ends < self._starts, np.int32), [0]), 0, 0) > 0
        first, last = pick(offsets, 0, 0), pick(offsets, 0, self._batch)
        wrong = falls | (first < 0) | (first > 0) | (last < self._total) | (last > self._total)
        fail_if(wrong, "its cu_seqlens must rise from 0 to the number of tokens")
        self._longest: Size
        (self._longest,) = known_sizes(where(wrong, 0, reduce("maximum", self._ends - self._starts, [0])))

    def by_sequence(self, x: Value) -> Value:
        places = insert_axis(self._starts, 1) + arange(self._longest)
        real = reshape(places < insert_axis(self._ends, 1), (*places.shape, 1, 1))
        return where(real, gather(x, places, 0), 0)

    def as_given(self, x: Value) -> Value:
        token, first = arange(self._total), full([self._total], 0, np.int32)
        owner = search(lambda sequence: gather(self._ends, sequence, 0) <= token, first, self._batch, self._batch)
        return gather(merge_axes(x, 0, 2), owner * self._longest + token - gather(self._starts, owner, 0), 0)


@microsoft(
    "CausalConvWithState",
    only={
        "ndim": 1,
        "input_channel_offset": 0,
        "input_channels": 0,
        "state_channels_last": -1,
        "state_length": 0,
        "state_update_capacity": 0,
    },
    choices=CONVOLUTION_ACTIVATIONS | WINDOWS,
)
def causal_convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    state_window: int = 0,
) -> list[Value]:
    """With `channels_last`, time is the second axis, and any number of axes after it hold the channels."""

    def channels_first(y: Value) -> Value:
        return move_axis(merge_axes(y, 2, y.rank), 2, 1) if channels_last else y

    def as_given(y: Value) -> Value:
        return reshape(move_axis(y, -1, -2), (*y.shape[:-2], y.shape[-1], *x.shape[2:])) if channels_last else y

    if (past := _latest(past, state_window)) is not None and channels_last:
        expect("past", past, (None, None, *x.shape[2:]))
    past = None if past is None else channels_first(past)
    result, whole = convolve_causally(channels_first(x), filters, bias, past, activation, dilation)
    tokens = result.shape[2]
    history = whole.shape[2] - tokens
    if not state_window:
        return [as_given(result), as_given(narrow(whole, 2, tokens, history))]
    kept = 1 if equal(tokens, 0) else minimum(tokens, state_window)
    states = view(whole, (kept, *whole.shape[:2], history), map(Walk, (2, 0, 1, 2)), (0, 0, tokens + 1 - kept))
    return [as_given(result), as_given(pad(states, [(state_window - kept, 0), *[(0, 0)] * 3]))]


@microsoft("LinearAttentionGate")
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value]:
    """The decay, as a logarithm, and beta."""
    expect("dt_bias", dt_bias, [None])
    expect("decay_scale", decay_scale, dt_bias.shape)
    expect("dt_bias", dt_bias, a.shape[-1:])
    expect("b", b, a.shape)
    decay = cast(decay_scale * softplus(cast(a, "f4") + dt_bias), a.dtype)
    return [decay] if b is None else [decay, sigmoid(b)]


@microsoft("GatedRMSNorm", choices={"activation": ("silu", "swish", "sigmoid")})
def gated_rms_norm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Each run of the last axis that is as long as `scale` is normalised by itself."""
    expect("scale", scale, [None])
    expect("gate", gate, x.shape)
    if (size := int(scale.shape[0])) < 1 or not equal(x.shape[-1] % size, 0):
        raise GraphError(f"the rows of its input, {describe(x.shape)}, are no multiple of its scale's {size} elements")
    heads, gates = (split_axis(widened(y), -1, x.shape[-1] // size, size) for y in (x, gate))
    normalized = rms_norm_with_scale(heads, widened(scale), -1, epsilon)[0]
    return cast(reshape(normalized * (sigmoid(gates) if activation == "sigmoid" else swish(gates)), x.shape), x.dtype)


@microsoft("GatedAdd", unsupported_inputs={3: "gate_weight"})
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    expect("second input", y, x.shape)
    expect("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate
