"""Linear attention and the operators around it, against onnxruntime, and by hand where its CPU has no kernel."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import lahar
from benchmarks.operator_cases import Fed, layer
from lahar.graphs.passes.lowering import linear_attention as lowering
from tests.answers import assert_agrees, assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.operators.one_layer import check, with_free_axes
from tests.graphs.samples import only_on

RULES = "linear", "gated", "delta", "gated_delta"
DEVICES = "vulkan", "discrete", "minimal"


def microsoft(op, *operands, outputs=2, **attributes):
    """Every array is fed, and None is an input that is left out."""
    inputs = ["" if x is None else Fed(x) for x in operands]
    return layer(op, *inputs, outputs=outputs, domain="com.microsoft", **attributes)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def operands(rule="gated_delta", batch=2, tokens=5, heads=(2, 2, 4), size=6, width=5, wide_decay=False, seed=0):
    """q, k, v, the past, the decay and beta. `heads` are those of the first three."""
    q, k, v = (normal(batch, tokens, heads[n], width if n == 2 else size, seed=seed + n) for n in range(3))
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    decay = -abs(normal(batch, tokens, heads[2] * (size if wide_decay else 1), seed=seed + 3)) / 4
    beta = 1 / (1 + np.exp(normal(batch, tokens, heads[2], seed=seed + 4)))
    packed = [x.reshape(batch, tokens, x.shape[2] * x.shape[3]) for x in (q, k, v)]
    past = normal(batch, heads[2], size, width, seed=seed + 5)
    return [*packed, past, decay if "gated" in rule else None, beta if "delta" in rule else None]


def attention(inputs, rule="gated_delta", heads=(2, 2, 4), **attributes):
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    return microsoft("LinearAttention", *inputs, update_rule=rule, **counts, **attributes)


def states_after_each_token(inputs, heads=(2, 2, 4)):
    """By onnxruntime, from each prefix of the tokens, along a new first axis."""
    ends = range(1, inputs[0].shape[1] + 1)
    prefixes = ([x[:, :end] if x.ndim == 3 else x for x in inputs] for end in ends)
    return np.stack([onnxruntime_outputs(*attention(prefix, heads=heads))["y1"] for prefix in prefixes])


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 24))])
def test_each_rule_agrees_with_onnxruntime_for_any_heads_and_sizes(load, seed):
    random, rule = np.random.default_rng(seed), RULES[seed % 4]
    heads = [(1, 1, 1), (2, 2, 4), (6, 2, 2), (8, 2, 4), (4, 1, 4), (1, 3, 3)][(seed + seed // 4) % 6]
    size, width = random.choice([1, 3, 8, 13, 16] + [20, 32, 65] * (seed > 3), 2).tolist()
    inputs = operands(rule, *random.integers(1, [4, 9]), heads, size, width, seed % 3 == 0, seed)
    if seed % 5 == 2:
        inputs[3] = None
    if inputs[5] is not None and seed % 8 == 2:
        inputs[5] = inputs[5][..., :1].copy()
    check(load, attention(inputs, rule, heads, scale=0.5 * (seed % 2)), free=seed % 2 == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "width", "tokens"), [(128, 128, 1), (128, 128, 2050), (256, 64, 9), (320, 12, 9)])
def test_heads_and_prompts_of_real_sizes(load, size, width, tokens):
    heads = (16, 16, 32) if tokens == 1 else (1, 1, 2)
    check(load, attention(operands(batch=1, tokens=tokens, heads=heads, size=size, width=width), heads=heads), 2e-5)


def test_extreme_decays_zeros_and_empty_sequences(load):
    inputs = operands(tokens=6)
    inputs[4][:, 1], inputs[4][:, 3], inputs[4][:, 4] = -1e30, -np.inf, 0
    inputs[1][:, 2], inputs[5][:, 5] = 0, 0
    model, _ = attention(inputs)
    runner = load(with_free_axes(model))
    for batch, tokens in (2, 6), (2, 4), (2, 0):
        _, feeds = attention([x[:batch, :tokens] if x.ndim == 3 else x[:batch] for x in inputs])
        assert_agrees(runner, model, feeds)
    outputs = runner.run(attention([x[:0] for x in inputs])[1])
    assert [y.shape for y in outputs.values()] == [(0, 6, 20), (0, 4, 6, 5)]


def test_a_nan_stays_in_its_own_head_and_column(load):
    inputs = operands(tokens=6)
    inputs[2][0, 2, 7] = inputs[1][1, 3, 6] = np.nan
    check(load, attention(inputs), free=True)


@only_on(*DEVICES)
def test_all_lengths_share_one_trace_and_one_dispatch_gives_both_results(load, traces):
    model, _ = attention(operands("delta"), "delta")
    runner = load(with_free_axes(model))
    for tokens in (1, 7, 2, 40):
        _, feeds = attention(operands("delta", tokens=tokens), "delta")
        assert_agrees(runner, model, feeds)
        kernels = kernels_of(runner, feeds)
        assert kernels.count("linear_attention") == 1 and (load.kind == "minimal" or len(kernels) == 1)
    assert len(traces) == 1


@pytest.mark.parametrize(("tokens", "window"), [(2, 3), slow(5, 3), slow(5, 1)])
def test_a_window_holds_the_states_after_the_last_tokens(load, tokens, window):
    inputs = operands(tokens=tokens)
    expected, states = onnxruntime_outputs(*attention(inputs)), states_after_each_token(inputs)
    expected["y1"] = np.concatenate([np.zeros((window, *states.shape[1:]), "f4"), states])[-window:]
    inputs[3] = np.stack([*[inputs[3] * np.nan] * (window - 1), inputs[3]])
    model, feeds = attention(inputs, state_window=window)
    assert_close(load(with_free_axes(model)).run(feeds), expected)


@only_on(*DEVICES)
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("keep", [4, slow(0), slow("all")])
def test_a_long_prompt_goes_in_chunks(load, monkeypatch, keep):
    monkeypatch.setattr(lowering, "LONGEST_LOOP", 3)
    inputs = operands(tokens=7)
    expected, states = onnxruntime_outputs(*attention(inputs)), states_after_each_token(inputs)
    if keep == "all":
        counts = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
        model, feeds = layer("LinearAttention", *map(Fed, inputs), opset=29, outputs=3, **counts)
        expected["y2"] = states.swapaxes(0, 1)
    else:
        inputs[3], expected["y1"] = (np.stack([inputs[3]] * keep), states[-keep:]) if keep else (inputs[3], states[-1])
        model, feeds = attention(inputs, state_window=keep)
    assert_close((runner := load(with_free_axes(model))).run(feeds), expected)
    assert kernels_of(runner, feeds).count("linear_attention") == (6 if keep == "all" else 3)


@pytest.mark.slow
def test_a_prompt_may_be_longer_than_a_drivers_longest_loop(load):
    heads = 2, 1, 1
    check(load, attention(operands(batch=1, tokens=70_000, heads=heads, size=4, width=4), heads=heads), free=True)


@pytest.mark.slow
def test_many_queries_for_each_state_shorten_the_chunks_in_any_bucket(load):
    heads = 64, 1, 1
    cases = [attention(operands(batch=1, tokens=n, heads=heads, size=2, width=2), heads=heads) for n in (9, 20, 1100)]
    runner = load(with_free_axes(cases[0][0]))
    for model, feeds in cases:
        assert_agrees(runner, model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["", "discrete", "minimal"])
def test_a_prompt_may_pass_the_binding_limit(limit, monkeypatch, target):
    monkeypatch.setenv("LAHAR_TARGET", target)
    limit(binding_bytes=1 << 16)
    model, feeds = attention(operands(batch=1, tokens=1500, size=16, width=16))
    with lahar.Runner(lahar.load(with_free_axes(model)), "vulkan") as runner:
        assert_agrees(runner, model, feeds)


def delta_net(axes, rule="gated_delta", *, batch=3, wide_decay=False, packed=False, offsets=None, **attributes):
    size, width, heads = 6, 5, 4
    q, k, v = normal(*axes, 2, size), normal(*axes, 2, size, seed=1) / 3, normal(*axes, heads, width)
    if packed:
        q, k, v = np.concatenate([x.reshape(*axes, -1) for x in (q, k, v)], -1), None, None
    wide = [size] * wide_decay
    decay = -abs(normal(*axes, heads, *wide)) if "gated" in rule else None
    beta = abs(normal(*axes, heads, seed=1)) / 3 if "delta" in rule else None
    gate = [normal(heads), normal(heads, *wide, seed=1)] * ("gate_activation" in attributes)
    inputs = q, k, v, offsets, decay, beta, normal(batch, heads, width, size), *gate
    return microsoft("GatedDeltaNet", *inputs, update_rule=rule, **attributes)


@pytest.mark.parametrize(
    "case",
    [
        delta_net((3, 4), packed=True, gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1),
        delta_net((9,), "gated", offsets=np.int32([0, 2, 2, 9]), wide_decay=True, gate_activation="kda"),
        slow(delta_net((12,), "linear", scale=2.0)),
        slow(delta_net((12,), "delta", packed=True, outputs=3)),
        slow(delta_net((3, 1), wide_decay=True, gate_activation="qwen")),
        slow(delta_net((3, 2), gate_activation="sigmoid", gate_lower_bound=-2.0)),
        slow(delta_net((9,), offsets=np.int32([0, 9]), batch=1, qk_l2_norm=1)),
    ],
)
def test_gated_delta_net_agrees_with_onnxruntime(load, case):
    check(load, case, free=True)


@pytest.mark.parametrize("offsets", [[0, 5, 3, 9], [1, 2, 3, 9], [0, 2, 3, 8], [0, 2, 3, 2**31 - 1]])
@only_on("host")
def test_offsets_that_do_not_divide_the_tokens_are_refused(load, offsets):
    model, feeds = delta_net((9,), offsets=np.int32(offsets))
    with pytest.raises(lahar.InputError, match="cu_seqlens must rise from 0"):
        load(model).run(feeds)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@only_on("host", "discrete")
def test_narrow_activations_leave_the_state_in_float32(load, dtype):
    model, feeds = delta_net((3, 4))
    narrow = {name: x if name == "x6" else x.astype(dtype) for name, x in feeds.items()}
    expected = onnxruntime_outputs(model, {name: x.astype("f4") for name, x in narrow.items()})
    model, _ = microsoft("GatedDeltaNet", *(narrow.get(f"x{number}") for number in range(7)))
    outputs = load(model).run(narrow)
    assert_close(outputs["y1"], expected["y1"])
    assert outputs["y0"].dtype == dtype
    assert_close(outputs["y0"].astype("f4"), expected["y0"], 2**-8)


@pytest.mark.parametrize(
    ("shape", "taps", "past", "attributes"),
    [
        ((2, 6, 2), 4, (2, 6, 3), {"activation": "silu"}),
        ((2, 5, 3, 2), 3, (2, 4, 3, 2), {"channels_last": 1, "dilation": 2}),
        slow((2, 6, 9), 3, None, {"dilation": 3, "activation": "swish"}),
        slow((2, 6, 9), 11, (2, 6, 10), {"activation": "silu"}),
        slow((2, 5, 6), 2, None, {"channels_last": 1}),
        slow((2, 6, 3), 1, (2, 6, 0), {}),
        slow((2, 6, 0), 4, (2, 6, 3), {}),
    ],
)
def test_the_causal_convolution_agrees_with_onnxruntime(load, shape, taps, past, attributes):
    inputs = normal(*shape), normal(6, 1, taps), past and normal(6), past and normal(*past, seed=1)
    check(load, microsoft("CausalConvWithState", *inputs, **attributes), free=True)


@pytest.mark.parametrize("tokens", [2, slow(5)])
def test_a_window_holds_the_convolutions_states_after_the_last_tokens(load, tokens):
    x, filters, past = normal(2, 6, tokens), normal(6, 1, 4), normal(3, 2, 6, 3)
    expected = onnxruntime_outputs(*microsoft("CausalConvWithState", x, filters, None, past[-1]))
    whole = np.concatenate([past[-1], x], 2)
    expected["y1"] = np.stack([whole[..., n : n + 3] if n > 0 else 0 * past[0] for n in range(tokens - 2, tokens + 1)])
    model, feeds = microsoft("CausalConvWithState", x, filters, None, past, state_window=3)
    assert_close(load(with_free_axes(model)).run(feeds), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), slow("f2", 1e-3)])
def test_the_gates_and_the_gated_norm_agree_with_onnxruntime(load, dtype, tolerance):
    x, y = (normal(2, 3, 12, seed=seed).astype(dtype) for seed in range(2))
    y[0, 0, :4], x[1, 1, :4] = [-200, 200, 30, -30], 0
    for case in (
        microsoft("LinearAttentionGate", y, normal(12), -abs(normal(12, seed=1)), x),
        microsoft("LinearAttentionGate", y, normal(12), -abs(normal(12, seed=1)), outputs=1),
        microsoft("GatedRMSNorm", x, normal(4).astype(dtype), y, outputs=1),
        microsoft("GatedRMSNorm", x, normal(12).astype(dtype), y, outputs=1, activation="sigmoid", epsilon=0.1),
        microsoft("GatedAdd", x, y, x[..., 5:6].copy(), outputs=1),
    ):
        check(load, case, tolerance, free=True)


STEPS = normal(2, 6, 3), normal(6, 1, 2)


@only_on("host")
@pytest.mark.parametrize(
    ("named", "case"),
    [
        ("ndim", microsoft("CausalConvWithState", *STEPS, ndim=2)),
        ("state_length", microsoft("CausalConvWithState", *STEPS, state_length=2)),
        ("dilation", microsoft("CausalConvWithState", *STEPS, dilation=0)),
        ("state_window", microsoft("CausalConvWithState", *STEPS, state_window=-1)),
        ("state_update_capacity", delta_net((3, 4), state_update_capacity=2)),
        ("gate_activation", delta_net((3, 4), gate_activation="relu")),
        ("batch divides its tokens", delta_net((10,))),
        ("gate_weight", microsoft("GatedAdd", *[normal(2, 3)] * 3, normal(3, 1), outputs=1)),
        ("VarlenCausalConvWithState", microsoft("VarlenCausalConvWithState", *STEPS)),
        ("needs a decay", attention(operands("delta"))),
        ("cannot go with 3 of queries", attention(operands(heads=(3, 2, 4)), heads=(3, 2, 4))),
        ("does not hold 3 heads", attention(operands(), heads=(2, 2, 3))),
        ("its past", attention(operands(), state_window=2)),
        ("no multiple", microsoft("GatedRMSNorm", normal(2, 6), normal(4), normal(2, 6), outputs=1)),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name_at_load(load, named, case):
    with pytest.raises((lahar.UnsupportedError, lahar.GraphError), match=named):
        load(case[0])
