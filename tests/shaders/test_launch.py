"""Work past a device's limits is split."""

import numpy as np
import pytest

import lahar
from tests.answers import assert_close, iota, normal, segments_of
from tests.graphs.samples import computed, graph_of, scaling

TABLE, W = normal(3000, 64), normal(64, 96)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_softmax_of_65536_rows_is_right(load):
    assert_close(
        computed(load, lambda b, x: b.Softmax(x), x=np.zeros((65536, 2), "f4")), np.full((65536, 2), 0.5, "f4")
    )


def test_a_launch_past_65535_workgroups_is_split(shared_runners):
    x = iota(1, 20_000_001)
    with shared_runners("vulkan").load(scaling()) as runner:
        assert runner.plan({"x": x}).dispatches > 1
        assert np.array_equal(runner.run({"x": x})["y"], 2 * x)


def test_a_tensor_one_value_past_the_binding_limit_is_right_to_the_end(device, limit):
    limit(binding_bytes=1 << 20, uniform_pointers=False)
    x = iota(262_145)
    with lahar.Runner(graph_of(lambda b, x: b.Relu(x), x=("n",)), device) as runner:
        assert np.array_equal(runner.run({"x": x})["y"], x)


@pytest.mark.parametrize("target", ["", "discrete"])
@pytest.mark.parametrize(
    ("layers", "truth"),
    [
        (lambda b, x: b.Softmax(x @ W), lambda x: softmax(x @ W)),
        (lambda b, x: b.Transpose(x) + 1, lambda x: x.T + 1),
        (lambda b, x: b.Transpose(x) @ x, lambda x: x.T @ x),
        (lambda b, x: b.ReduceMax(x, [0]), lambda x: x.max(0, keepdims=True)),
        (lambda b, x: b.Concat(x, -x, axis=0), lambda x: np.concatenate([x, -x])),
        (lambda b, x: b.Cast(x * 99, to="int64") + 1, lambda x: (x * 99).astype(int) + 1),
        (
            lambda b, x: b.Gather(TABLE, b.Cast(b.ReduceMax(x, [1]) * 2000, to="int32")),
            lambda x: TABLE[(x.max(1, keepdims=True) * 2000).astype(int)],
        ),
    ],
)
def test_every_kind_of_kernel_splits_under_low_limits(layers, truth, target, limit, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", target)
    limit(binding_bytes=1 << 18, groups=50)
    x = normal(2503, 64) / 4
    with lahar.Runner(graph_of(layers, x=("n", 64)), "vulkan") as runner:
        assert_close(runner.run({"x": x})["y"], truth(x))
        for dispatch in (c for segment in segments_of(runner, {"x": x}) for c in segment.commands if len(c) > 2):
            assert dispatch.groups <= 50
            bound = zip(dispatch.kernel.slots, dispatch.bindings, strict=True)
            assert all(region.size <= 1 << 18 for slot, region in bound if slot.access.name != "ADDRESS")


def test_a_result_is_right_as_it_grows_past_the_binding_limit(limit):
    limit(binding_bytes=1 << 16)
    with lahar.Runner(scaling(64), "vulkan") as runner:
        for rows in (100, 1000, 1001, 990):
            assert_close(runner.run({"x": (x := normal(rows, 64))})["y"], 2 * x)
