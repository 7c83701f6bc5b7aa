"""What a state promises, on graphs small enough to work out by hand."""

import copy
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import trio

import lahar
from lahar.scheduler.runtime.run import Run
from lahar.workers.vulkan import vk
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs, until
from tests.graphs.samples import graph_of, only_on


def history(width=4):
    """Keeps every row that it has been fed, and gives their sum."""

    def layers(b, x, past):
        return {"present": (present := b.Concat(past, x, axis=0)), "y": b.ReduceSum(present, [0], keepdims=0)}

    return graph_of(layers, x=("new", width), past=("length", width))


def counter():
    return graph_of(lambda b, x, total: {"next": 2 * total + x, "y": total}, x=("n",), total=("n",))


def lstm():
    def layers(b, x, h, c):
        y, next_h, next_c = b.LSTM(x, normal(1, 32, 5), normal(1, 32, 8), None, None, h, c, hidden_size=8, outputs=3)
        return {"y": y, "hn": next_h, "cn": next_c}

    return graph_of(layers, x=("time", "batch", 5), h=(1, "batch", 8), c=(1, "batch", 8))


def window():
    """A causal convolution, as in streaming speech, which keeps its last two frames."""

    def layers(b, x, past):
        both = b.Concat(past, x, axis=2)
        return {"present": b.Slice(both, [-2], [2**31], [2]), "y": b.Conv(both, normal(6, 4, 3))}

    return graph_of(layers, x=(1, 4, "time"), past=(1, 4, 2))


def test_runs_happen_in_the_order_of_submission(load):
    runner = load(counter())
    with runner.state({"next": "total"}) as state:
        futures = [runner.submit({"x": np.float32([bit, 1])}, state=state) for bit in (1, 0, 1, 1, 0)]
        fork = state.fork()
        state.reset()
        assert runner.run({"x": np.float32([5, 5, 5])}, state=state)["y"].tolist() == [0, 0, 0]
        assert [x.result()["y"].tolist() for x in futures] == [[0, 0], [1, 1], [2, 3], [5, 7], [11, 15]]
        assert fork.arrays()["total"].tolist() == [22, 31]


@pytest.mark.parametrize(
    ("make", "carry", "shape", "zeros"),
    [(lstm, {"hn": "h", "cn": "c"}, (3, 2, 5), (1, 2, 8)), (window, {"present": "past"}, (1, 4, 5), (1, 4, 2))],
)
@pytest.mark.parametrize("max_batch", [1, 3])
def test_state_of_a_fixed_size_starts_as_zeros(load, make, carry, shape, zeros, max_batch, caplog):
    runner = load(graph := make(), max_batch=max_batch, max_delay=0.3)
    streams = [(runner.state(carry), dict.fromkeys(carry.values(), np.zeros(zeros, np.float32))) for _ in range(3)]
    for step in range(3):
        feeds = [{"x": normal(*shape, seed=3 * step + number)} for number in range(3)]
        futures = [runner.submit(own, state=state) for own, (state, _) in zip(feeds, streams, strict=True)]
        for future, own, (_, carried) in zip(futures, feeds, streams, strict=True):
            expected = onnxruntime_outputs(as_onnx(graph), own | carried)
            carried.update({name: expected.pop(output) for output, name in carry.items()})
            assert_close(future.result(), expected, 1e-4)
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (lambda b, x, past: b.Concat(x, past, axis=0), lambda x, past: np.vstack([x, past])),
        (lambda b, x, past: b.Concat(past * 2, x, axis=0), lambda x, past: np.vstack([past * 2, x])),
        (lambda b, x, past: b.Concat(past, x, past, axis=0), lambda x, past: np.vstack([past, x, past])),
        (
            lambda b, x, past: b.Concat(past, x + b.ReduceSum(past, [0]), axis=0),
            lambda x, past: np.vstack([past, x + past.sum(0)]),
        ),
        (
            lambda b, x, past: b.Slice(b.Concat(past, x, axis=0), [-5], [2**31], [0]),
            lambda x, past: np.vstack([past, x])[-5:],
        ),
        (
            lambda b, x, past: b.Concat(past, b.Compress(x, b.Gather(x, 0, axis=1) > 0, axis=0), axis=0),
            lambda x, past: np.vstack([past, x[x[:, 0] > 0]]),
        ),
    ],
    ids=["prepended", "rewritten", "doubled", "read", "sliding", "filtered"],
)
@pytest.mark.parametrize("max_batch", [1, 2])
def test_state_that_grows_in_other_ways(load, present, expected, max_batch):
    def layers(b, x, past):
        return {"present": (made := present(b, x, past)), "y": b.ReduceSum(made, [0], keepdims=0)}

    runner = load(graph_of(layers, x=("new", 4), past=("length", 4)), max_batch=max_batch, max_delay=0.05)
    pasts = [normal(0, 4), normal(3, 4)]
    states = [runner.state(), runner.state(initial={"past": pasts[1]})]
    for step in range(4):
        futures = [runner.submit({"x": normal(2, 4, seed=step)}, state=state) for state in states]
        pasts = [expected(normal(2, 4, seed=step), past) for past in pasts]
        for future, past in zip(futures, pasts, strict=True):
            assert_close(future.result()["y"], past.sum(0), 1e-4)
    for state, past in zip(states, pasts, strict=True):
        assert_close(state.arrays()["past"], past)


def test_tensors_may_be_fed_and_kept_beside_a_state(load):
    runner = load(history())
    with runner.state() as state, runner.scope():
        x, y = runner.upload(normal(3, 4)), runner.empty((4,))
        kept = runner.run({"x": x}, keep=["y"], state=state)["y"]
        runner.run({"x": x}, into={"y": y}, state=state)
        assert_close(runner.download(kept), normal(3, 4).sum(0))
        assert_close(runner.download(y), 2 * normal(3, 4).sum(0))


@only_on("vulkan", "host")
def test_misuse_gets_an_error_that_says_what_to_do(load):
    runner, x = load(history()), {"x": normal(1, 4)}
    for call, message in [
        (load(counter()).state, "needs `carry`"),
        (lambda: runner.state({"z": "past"}), "no output 'z'"),
        (lambda: runner.state({"present": "z"}), "no input 'z'"),
        (lambda: runner.state({"present": "past", "y": "past"}), "the same input"),
        (lambda: runner.state(initial=x), "some of the carried inputs"),
        (lambda: runner.state(initial={"past": normal(1, 5)}), "'past'"),
        (lambda: runner.run(x | {"past": normal(1, 4)}, state=runner.state()), "carried by the state"),
        (lambda: runner.run(x, keep=["present"], state=runner.state()), "no output 'present' beside the state"),
        (lambda: runner.run(x, state=load(history()).state()), "another model"),
        (lambda: runner.run(x, state={}), "must be a lahar.State"),
    ]:
        with pytest.raises(lahar.InputError, match=message):
            call()
    with runner.state() as state:
        pass
    for call in (state.fork, state.arrays, state.reset, lambda: runner.run(x, state=state)):
        with pytest.raises(lahar.DisposedError):
            call()
    state.close()


@only_on("vulkan", "host")
def test_an_axis_that_cannot_be_told_is_named(load):
    runner = load(graph_of(lambda b, x, past: {"present": past + x, "y": x}, x=(1,), past=("rows", 3)))
    with pytest.raises(lahar.InputError, match=r"axis 0, rows, of the carried input 'past'.*initial="):
        runner.run({"x": [1.0]}, state=runner.state())
    runner.run({"x": [1.0]}, state=(state := runner.state(initial={"past": np.ones((2, 3), np.float32)})))
    assert state.arrays()["past"].tolist() == [[2, 2, 2]] * 2


@pytest.mark.parametrize("max_batch", [1, 4])
async def test_a_cancelled_run_leaves_its_state_as_it_was(device, max_batch):
    async def talk(seed):
        random, rows, cancelled = np.random.default_rng(seed), [], 0
        with model.state() as state:
            for step in range(60):
                with trio.move_on_after(10 if step % 8 == 0 else 10 ** random.uniform(-5, -2)) as scope:
                    y = (await model.run({"x": (x := normal(1, 4, seed=step))}, state=state))["y"]
                    rows.append(x)
                    assert_close(y, np.vstack(rows).sum(0), 1e-4)
                cancelled += scope.cancelled_caught
            assert cancelled
            assert_close((await state.arrays())["past"], np.vstack(rows))

    async with lahar.open_engine(device) as engine:
        model = await engine.load(history(), max_batch=max_batch, max_delay=0.001)
        async with trio.open_nursery() as nursery:
            for seed in range(max_batch):
                nursery.start_soon(talk, seed)
        await until(lambda: engine.memory().used == engine.memory().busy == 0)


def test_a_cancelled_future_leaves_its_state_as_it_was(load):
    runner = load(history())
    with runner.state() as state:
        futures = [runner.submit({"x": normal(1, 4, seed=step)}, state=state) for step in range(12)]
        cancelled = [step % 3 == 1 and future.cancel() for step, future in enumerate(futures)]
        assert any(cancelled)
        rows = [normal(1, 4, seed=step) for step in range(12) if not cancelled[step]]
        assert_close(state.arrays()["past"], np.vstack(rows))


def test_a_state_that_cannot_grow_says_so_and_stays_usable(device):
    with lahar.Runner(history(1024), device, memory_limit=1 << 20) as runner, runner.state() as state:
        rows = 0
        with pytest.raises(lahar.OutOfMemoryError, match="state"):
            for _ in range(64):
                runner.run({"x": np.ones((8, 1024), np.float32)}, state=state)
                rows += 8
        assert 64 <= rows < 256
        assert state.arrays()["past"].shape == (rows, 1024) if device == "host" else state.nbytes == rows * 4096
        assert runner.run({"x": np.ones((0, 1024), np.float32)}, state=state)["y"][0] == rows
        state.reset()
        assert runner.run({"x": np.ones((8, 1024), np.float32)}, state=state)["y"][0] == 8
        assert runner.memory().peak <= 1 << 20


def test_a_driver_that_refuses_memory_loses_nothing(vulkan):
    def refuse(name):
        if name == "AllocateMemory":
            raise vk.failure(name, vk.ERROR_OUT_OF_DEVICE_MEMORY)

    with lahar.Runner(history(4096), "vulkan") as runner, runner.state() as state:
        runner.run({"x": normal(3, 4096)}, state=state)
        vulkan.before = refuse
        with pytest.raises(lahar.OutOfMemoryError):
            runner.run({"x": normal(5000, 4096)}, state=state)
        vulkan.before = lambda name: None
        assert_close(runner.run({"x": normal(3, 4096)}, state=state)["y"], 2 * normal(3, 4096).sum(0), 1e-4)


async def test_a_state_that_is_forgotten_is_freed(device):
    async with lahar.open_engine(device) as engine:
        model = await engine.load(history())
        await model.run({"x": normal(3, 4)}, state=(state := model.state()))
        assert engine.memory().used > 0
        del state
        gc.collect()
        await until(lambda: engine.memory().used == 0)


def test_a_warm_token_is_one_submission(vulkan):
    with lahar.Runner(history(), "vulkan") as runner, runner.state() as state:
        for _ in range(70):
            runner.run({"x": normal(1, 4)}, state=state)
        before = vulkan.made.copy()
        for _ in range(20):
            y = runner.run({"x": normal(1, 4)}, state=state)["y"]
        calls = vulkan.made - before
        assert calls["QueueSubmit"] == 20 and set(calls) <= {
            "QueueSubmit",
            "WaitSemaphores",
            "GetSemaphoreCounterValue",
        }
        assert_close(y, 90 * normal(1, 4)[0], 1e-4)


def test_a_copy_is_a_fork(load):
    runner = load(history(1))
    runner.run({"x": [[1]]}, state=(state := runner.state()))
    for each in (copy.copy(state), copy.deepcopy(state), state):
        assert runner.run({"x": [[2]]}, state=each)["y"].tolist() == [3]


@pytest.mark.parametrize("empty", ["1, 1, 0, 2", "0, 1, 1, 2", "0"])
def test_a_merged_decoder_keeps_the_keys_of_its_cross_attention(load, empty):
    own, cross = '"past_key_values.0.decoder.key"', '"past_key_values.0.encoder.key"'
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[1, 1, n, 2] x, float[1, 1, e, 2] heard, float[1, 1, p, 2] {own}, float[1, 1, f, 2] {cross},
           bool[1] use_cache_branch) => (float[] y, float[] "present.0.decoder.key", float[] "present.0.encoder.key") {{
            "present.0.decoder.key" = Concat<axis = 2>({own}, x)
            attended, "present.0.encoder.key" = If(use_cache_branch) <
                then_branch = later () => (kept, nothing) {{
                    kept = Identity({cross})
                    nothing = Constant<value = float[{empty}] {{}}>()
                }},
                else_branch = first () => (made, again) {{
                    made = Add(heard, heard)
                    again = Identity(made)
                }}>
            both = Concat<axis = 2>("present.0.decoder.key", attended)
            y = ReduceSum<keepdims = 0>(both)
        }}""")
    feeds = {"x": np.ones((1, 1, 1, 2)), "heard": np.full((1, 1, 3, 2), 10.0)}
    with (runner := load(model)).state() as state:
        sums = [runner.run(feeds | {"use_cache_branch": [step > 0]}, state=state)["y"].item() for step in range(4)]
        assert (sums, state.arrays()[cross.strip('"')].shape) == ([122, 124, 126, 128], (1, 1, 3, 2))


def test_an_ordinary_graph_may_empty_its_state(load):
    graph = graph_of(lambda b, x, past: {"present": x, "y": b.ReduceSum(past, keepdims=0)}, x=("n",), past=("m",))
    with (runner := load(graph)).state(initial={"past": [1.0]}) as state:
        assert [runner.run({"x": x}, state=state)["y"].item() for x in ([2, 3], [], [4], [])] == [1, 5, 0, 4]


@pytest.fixture
def stalled(monkeypatch):
    """Set once a run has begun. That run ends only by being cancelled, and lingers as one on a device does."""
    began = threading.Event()

    async def run(*_):
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.1)

    monkeypatch.setattr(Run, "attempt", run)
    return began


@pytest.mark.no_device
@pytest.mark.timeout(60)
def test_the_engine_closes_straight_after_a_cancelled_run_and_its_state(stalled):
    with lahar.Runner(history(1), "host") as runner, runner.state() as state:
        future = runner.submit({"x": [[1]]}, state=state)
        stalled.wait()
        assert future.cancel()
    assert not runner._thread._thread.is_alive()


@pytest.mark.no_device
@pytest.mark.timeout(120)
def test_a_runner_closes_while_other_threads_run_on_states():
    def decode(runner):
        with pytest.raises(lahar.DisposedError), runner.state() as state:
            while True:
                runner.run({"x": [[1]]}, state=state)

    with ThreadPoolExecutor(3) as pool:
        for trial in range(40):
            with lahar.Runner(history(1), "host") as runner:
                threads = [pool.submit(decode, runner) for _ in range(3)]
                time.sleep(0.01 + trial / 2000)
            for thread in threads:
                thread.result()


@pytest.mark.no_device
def test_what_a_futures_callback_asks_of_a_state_keeps_its_order():
    def callback():
        later.append(runner.submit({"x": [[2]]}, state=state))
        later.append(runner.submit({"x": [[4]]}, state=state.fork()))

    with lahar.Runner(history(1), "host") as runner, runner.state() as state:
        later = []
        runner.run({"x": [[1]]}, state=state)
        runner._thread.call(callback)
        assert [future.result()["y"].item() for future in later] == [3, 7]


async def test_a_state_that_is_closed_while_it_is_read_leaves_nothing():
    async with lahar.open_engine("vulkan") as engine:
        state = (model := await engine.load(history())).state()
        await model.run({"x": normal(300, 4)}, state=state)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(state.arrays)
            await trio.testing.wait_all_tasks_blocked()
            state.close()
        await until(lambda: engine.memory().used == 0)


@only_on("vulkan", "host")
def test_an_output_of_another_rank_cannot_be_carried(load):
    runner = load(graph_of(lambda b, x, past: {"present": b.Unsqueeze(past + x, [0]), "y": x}, x=(2,), past=(2,)))
    with pytest.raises(lahar.InputError, match="must have 1 axes"):
        runner.run({"x": [1, 2]}, state=runner.state())


async def test_a_warm_run_that_finds_the_pools_about_to_be_let_go_is_not_left_waiting():
    async with lahar.open_engine("vulkan") as engine, trio.open_nursery() as nursery:
        state = (model := await engine.load(history(1))).state()
        for _ in range(3):
            await model.run({"x": [[1]]}, state=state)
        async with state._slot.contents.pools._exclusive():
            nursery.start_soon(lambda: model.run({"x": [[1]]}, state=state))
            while state._slot.is_idle:
                await trio.lowlevel.checkpoint()
        await until(lambda: state.length == 4)
