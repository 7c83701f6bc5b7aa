"""Attention skips the keys that a mask hides, and gives what it would have given without skipping."""

import numpy as np
import pytest

import lahar
from lahar.graphs.passes import attention
from lahar.shaders.kernels.attention.hidden_keys import KeyRuns
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal, segments_of
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("discrete", "vulkan")

LOWEST, SIZE = np.finfo("f4").min, 12


@pytest.fixture(params=["fp32", "fp16"])
def precision(request, load):
    if request.param == "fp16" and (load.kind != "discrete" or not load.target.matrices):
        pytest.skip("only cooperative matrices have an attention kernel of their own for fp16")
    return request.param


@pytest.fixture(autouse=True)
def in_one_kernel(monkeypatch):
    """Mesa 22 would compute attention at these sizes as two matmuls."""
    monkeypatch.setattr(attention, "MOST_SCORES", 0)


def operands(queries, keys):
    """fp16 holds them exactly."""
    shapes = {"q": queries, "k": keys, "v": keys}
    return {x: normal(1, n, SIZE, seed=ord(x)).astype("f2").astype("f4") for x, n in shapes.items()}


def loaded(load, masking, dtype=np.float32, **options):
    def layers(b, q, k, v, mask):
        return b.Softmax(masking(b, q @ b.Transpose(k, perm=[0, 2, 1]), mask)) @ v

    shapes = {"q": (1, "n", SIZE), "k": (1, "s", SIZE), "v": (1, "s", SIZE), "mask": (dtype, "n", "s")}
    return load(graph_of(layers, **shapes), **options)


def adding(b, scores, mask):
    return scores * 0.25 + mask


def selecting(b, scores, mask):
    return b.Where(mask, scores * 0.25, np.float32(-np.inf))


def by_hand(q, k, v, mask):
    with np.errstate(all="ignore"):
        scores = q @ k.mT * np.float32(0.25)
        logits = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v


def patterns(queries, keys):
    """Which keys each query sees."""
    i, j = np.arange(queries)[:, None], np.arange(keys)
    ahead = j - i - (keys - queries)
    return {
        "causal": j <= i,
        "sliding": (ahead <= 0) & (ahead > -70),
        "sliding, with the first key and the last": (ahead <= 0) & (ahead > -70) | (j == 0) | (j == keys - 1),
        "every other tile": (j // 32 % 2 == 0) & (i >= 0),
        "one key in the midst of a hidden tile": (j <= i) | (i == 5) & (j == keys - 20),
        "padded on the left, so that some queries see nothing": (j <= i) & (j >= 37),
        "nothing": (j < 0) & (i >= 0),
        "everything": (j >= 0) & (i >= 0),
    }


def skips(runner, feeds):
    return "skips" in kernels_of(runner, feeds, whole=True)[-1]


def test_an_additive_mask_keeps_its_meaning_whatever_it_takes_for_minus_infinity(load, precision):
    runner, feeds = loaded(load, adding, precision=precision), operands(70, 301)
    tolerance = 1e-5 if precision == "fp32" else 2e-3
    for name, visible in patterns(70, 301).items():
        for hidden in (-np.inf, LOWEST, -1e9, -2000):
            mask = np.where(visible, 0, hidden).astype("f4")
            loose = hidden == -2000 and not visible.any(1).all()  # A logit there is rounded to 2⁻¹³.
            got, expected = runner.run(feeds | {"mask": mask})["y"], by_hand(**feeds, mask=mask)
            assert_close({name: got}, {name: expected}, max(tolerance, 2e-4 * loose))
    assert skips(runner, feeds | {"mask": mask})

    mask = np.where(patterns(70, 301)["causal"], 0, -2000).astype("f4")
    for name, place, number in [("k", 299, 6e4), ("k", 299, np.nan), ("v", 200, np.inf), ("v", 300, np.nan)]:
        changed = feeds | {name: feeds[name].copy(), "mask": mask}
        changed[name][0, place, SIZE - 1] = number
        assert_close(runner.run(changed)["y"], by_hand(**changed), max(tolerance, 1e-3 * (number == 6e4)))
    mask[3, 250] = np.nan
    assert_close(runner.run(feeds | {"mask": mask})["y"], by_hand(**feeds, mask=mask), tolerance)


def test_a_boolean_mask_hides_a_key_that_is_nan_but_not_a_value(load):
    runner, feeds = loaded(load, selecting, np.bool_), operands(530, 530)
    for mask in patterns(530, 530).values():
        assert_close(runner.run(feeds | {"mask": mask})["y"], by_hand(**feeds, mask=mask))
    feeds["k"][0, 500], feeds["v"][0, 400, 3], mask = np.nan, np.nan, patterns(530, 530)["causal"]
    assert_close(y := runner.run(feeds | {"mask": mask})["y"], by_hand(**feeds, mask=mask))
    assert np.isnan(y[0, :500]).sum() == 500 and skips(runner, feeds | {"mask": mask})


def test_hidden_keys_are_really_passed_over(load, precision, monkeypatch, cache):
    """A kernel that is kept from checking the values shows which of them it multiplies."""
    monkeypatch.setattr(KeyRuns, "_include_magnitudes", lambda *_: None)
    feeds = operands(300, 300) | {"mask": np.where(patterns(300, 300)["sliding"], 0, LOWEST).astype("f4")}
    feeds["v"][0, 150] = np.nan
    reached = np.isnan(loaded(load, adding, precision=precision).run(feeds)["y"][0, :, 0])
    assert reached[150:220].all() and not reached[:128].any() and not reached[256:].any()


@pytest.mark.parametrize(
    "options", [{"local_window_size": 90, "softcap": 5.0}, pytest.param({"smooth_softmax": 1}, marks=pytest.mark.slow)]
)
def test_group_query_attention_skips(load, options):
    def layers(b, q, k, v):
        lengths = np.int32([1099]), np.int32(1100)
        return b.GroupQueryAttention(q, k, v, None, None, *lengths, num_heads=2, kv_num_heads=1, outputs=3, **options)[
            0
        ]

    graph = graph_of(layers, q=(1, "n", 16), k=(1, "n", 8), v=(1, "n", 8))
    feeds = {"q": normal(1, 1100, 16), "k": normal(1, 1100, 8), "v": normal(1, 1100, 8, seed=1)}
    assert_agrees(runner := load(graph), as_onnx(graph), feeds)
    assert any("skips" in name for name in kernels_of(runner, feeds, whole=True))


def test_logits_that_may_fall_as_their_scores_rise_are_never_skipped(load):
    feeds = operands(20, 300) | {"mask": np.zeros((20, 300), "f4")}
    for masking in (lambda b, x, mask: mask - x, lambda b, x, mask: x * -1.0 + mask, lambda b, x, mask: x * x + mask):
        assert not skips(loaded(load, masking), feeds)


def test_a_causal_mask_of_a_fixed_size_is_skipped_too(load):
    feeds = operands(300, 300)
    heads = {name: x[None] for name, x in feeds.items()}
    shapes = {name: x.shape for name, x in heads.items()}
    runner = load(graph_of(lambda b, q, k, v: b.Attention(q, k, v, is_causal=1, scale=0.25), **shapes))
    assert_close(runner.run(heads)["y"][0], by_hand(**feeds, mask=patterns(300, 300)["causal"]))
    assert skips(runner, heads) and runner.plan(heads).dispatches == 1


@pytest.mark.slow
def test_a_gpu_with_no_subgroups_and_the_least_shared_memory_skips_too(load, limit, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    limit(subgroup=1, matrices=None, shared_bytes=16384, lanes=128)
    feeds = operands(600, 1100) | {"mask": np.where(patterns(600, 1100)["sliding"], 0, LOWEST).astype("f4")}
    with loaded(lambda graph: lahar.Runner(graph, "vulkan"), adding) as runner:
        assert_close(runner.run(feeds)["y"], by_hand(**feeds))
        (command,) = (x for segment in segments_of(runner, feeds) for x in segment.commands if hasattr(x, "kernel"))
        assert "skips" in command.kernel.name and command.kernel.shared_bytes <= 16384
