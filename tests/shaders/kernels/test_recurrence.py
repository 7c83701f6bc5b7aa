"""Both kernels for LSTM, GRU and RNN, with each of their options, against onnxruntime."""

import numpy as np
import pytest

import lahar
from benchmarks.operator_cases import Fed, layer
from lahar.shaders import selection
from lahar.shaders.kernels import recurrence
from lahar.shaders.kernels.recurrence import PersistentRecurrence, SteppedRecurrence
from tests.answers import assert_agrees, assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.samples import only_on

on_devices = only_on("vulkan", "discrete", "minimal")
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def recurrent(op, steps, batch, hidden, *, lengths=False, dtype="f4", **attributes):
    ways, rows, parts = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden, 1 + (op == "LSTM")
    weights = normal(ways, rows, 3) / 2, normal(ways, rows, hidden) / hidden**0.5, normal(ways, 2 * rows) / 2
    model, feeds = layer(
        op,
        Fed(normal(steps, batch, 3).astype(dtype)),
        *(x.astype(dtype) for x in weights),
        Fed(np.random.default_rng(steps).integers(1, steps + 1, batch, np.int32)) if lengths else "",
        *(Fed(normal(ways, batch, hidden, seed=seed).astype(dtype)) for seed in range(parts)),
        hidden_size=hidden,
        outputs=1 + parts,
        **attributes,
    )
    for x in model.graph.input:
        for axis, size in enumerate(x.type.tensor_type.shape.dim[:2]):
            size.dim_param = f"{x.name}_{axis}"
    return model, feeds


@pytest.fixture
def force(monkeypatch, cache):
    """Leaves one kernel to choose from, with so many rows and short dispatches."""

    def force(kernel, rows):
        rivals = {SteppedRecurrence, PersistentRecurrence} - {kernel}
        monkeypatch.setattr(selection, "KERNELS", [x for x in selection.KERNELS if x not in rivals])
        monkeypatch.setattr(recurrence, "ROWS", [rows])
        monkeypatch.setattr(recurrence, "LONGEST_SPAN", 3)

    return force


@on_devices
@pytest.mark.parametrize("kernel", [SteppedRecurrence, PersistentRecurrence])
@pytest.mark.parametrize(
    ("op", "rows", "batch", "hidden", "options"),
    [
        ("GRU", 2, 3, 11, {"lengths": True}),
        slow("LSTM", 4, 5, 70, {"direction": "reverse", "lengths": True}),
        slow("LSTM", 1, 2, 131, {}),
        slow("GRU", 3, 4, 8, {"linear_before_reset": 1}),
        slow("GRU", 1, 2, 300, {}),
        slow("RNN", 4, 1, 1, {"direction": "bidirectional"}),
    ],
)
def test_each_kernel_carries_the_state_from_one_dispatch_to_the_next(
    load, force, kernel, op, rows, batch, hidden, options
):
    force(kernel, rows)
    model, feeds = recurrent(op, 7, batch, hidden, **options)
    assert_agrees(runner := load(model), model, feeds, 2e-5)
    assert kernels_of(runner, feeds).count(kernel.name) >= 3
    for steps in (6, 1):
        assert_agrees(runner, *recurrent(op, steps, batch, hidden, **options), 2e-5)


@on_devices
@pytest.mark.parametrize(("op", "batch", "hidden"), [("LSTM", 2, 24), slow("LSTM", 1, 256), slow("GRU", 8, 128)])
def test_five_hundred_steps_take_a_few_dispatches(load, op, batch, hidden):
    model, feeds = recurrent(op, 500, batch, hidden)
    assert_agrees(runner := load(model), model, feeds, 1e-4)
    assert runner.plan(feeds).dispatches < (32 if load.kind == "minimal" else 16)


@on_devices
@pytest.mark.slow
def test_a_sequence_may_be_longer_than_a_drivers_longest_loop(load):
    model, feeds = recurrent("GRU", 70_000, 1, 4)
    assert_agrees(load(model), model, feeds, 1e-4)


@on_devices
def test_a_large_state_is_spread_over_the_device(load):
    model, feeds = recurrent("RNN", 8, 1, 1536)
    assert SteppedRecurrence.name in kernels_of(load(model), feeds)


@only_on("vulkan", "discrete")
@pytest.mark.slow
def test_doubles_are_kept_whole(load):
    """onnxruntime has no kernel for them, so the answer is by hand."""
    x, w, r = (normal(*shape).astype("f8") / 3 for shape in ((5, 2, 3), (1, 11, 3), (1, 11, 11)))
    state = np.zeros((2, 11))
    for step in x:
        state = np.maximum(step @ w[0].T + state @ r[0].T, 0)
    model, feeds = layer("RNN", Fed(x), w, r, hidden_size=11, activations=["Relu"], outputs=2)
    assert_close(load(model).run(feeds)["y1"], state[None], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["vulkan", "discrete"], indirect=True)
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(300, 4, 16), (3, 2, 96)])
def test_the_states_and_the_weights_may_pass_the_binding_limit(device, limit, steps, batch, hidden):
    limit(binding_bytes=1 << 16)
    model, feeds = recurrent("LSTM", steps, batch, hidden)
    with lahar.Runner(lahar.load(model), device) as runner:
        assert_close(runner.run(feeds), onnxruntime_outputs(model, feeds), 1e-4)


@on_devices
def test_float64_is_exact_although_no_device_has_its_tanh(load):
    x, w, r = (np.float64(normal(*shape)) / 2 for shape in [(4, 2, 3), (1, 5, 3), (1, 5, 5)])
    model, feeds = layer("RNN", Fed(x), w, r, hidden_size=5, outputs=2)
    state = np.zeros((2, 5))
    for step in x:
        state = np.tanh(step @ w[0].T + state @ r[0].T)
    assert_close(load(model).run(feeds)["y1"][0], state, 1e-12)
