import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import trio

import lahar
from lahar.scheduler.memory import copying
from tests.answers import assert_close, iota, normal, until
from tests.graphs.samples import graph_of, rotation, scaling

X = normal(5, 32)


@pytest.fixture
def runner(device):
    with lahar.Runner(scaling(), device) as runner:
        yield runner


@pytest.mark.parametrize("array", [X.T, iota(0, 3), np.array(True), np.arange(999, dtype=">i8"), X.astype("f2")])
def test_what_is_uploaded_comes_back(runner, array, monkeypatch):
    monkeypatch.setattr(copying, "STAGING_BYTES", 256)
    assert_close(runner.download(runner.upload(array)), array.astype(array.dtype.newbyteorder("=")), 0)


def test_one_models_output_feeds_another_without_passing_through_the_host(runner):
    with runner.load(graph_of(lambda b, x: x @ rotation(32), x=("n", 32))) as second:
        kept = runner.run({"x": runner.upload(X)}, keep=["y"])["y"]
        assert (type(kept), kept.shape, kept.dtype) == (lahar.Tensor, X.shape, np.float32)
        result = second.run({"x": kept}, keep=["y"])["y"]
        for model in (runner, second):
            (plan,) = model._model._executable.executor.compiler._plans.values()
            assert {kind for kind, _ in plan.block_bytes} <= {"tensor", "weights"} or runner.device == "host"
        assert_close(runner.download(result), 2 * X @ rotation(32))


def test_into_may_name_a_feed(runner):
    state, other = runner.upload(X), runner.upload(-X)
    graph = graph_of(lambda b, x, z: {"turned": x @ rotation(32), "old": x, "sum": x + z}, x=("n", 32), z=("n", 32))
    with runner.load(graph) as model:
        outputs = model.run({"x": state, "z": other}, into={"turned": state, "old": other})
    assert (outputs["turned"], outputs["old"]) == (state, other)
    assert_close(outputs["sum"], 0 * X)
    assert_close(runner.download(state), X @ rotation(32))
    assert_close(runner.download(other), X)


def test_two_outputs_of_one_value_are_two_tensors(runner):
    with runner.load(graph_of(lambda b, x: {"a": (y := -x), "b": y, "c": y}, x=("n", 32))) as model:
        outputs = model.run({"x": X}, keep=["a"], into={"b": runner.empty(X.shape)})
    runner.run({"x": X}, into={"y": outputs["b"]})
    assert_close(runner.download(outputs["a"]) + outputs["c"], -2 * X)


def test_a_view_shares_memory_and_outlives_its_base(runner):
    base = runner.empty(X.shape, "float32")
    view = base.view((-1, 16))
    runner.run({"x": X}, into={"y": base})
    base.close()
    base.close()
    assert_close(runner.download(view), 2 * X.reshape(-1, 16))
    for use in (runner.download, lambda t: t.view((160,)), lambda t: runner.run({"x": t})):
        with pytest.raises(lahar.DisposedError):
            use(base)
    view.close()
    assert runner.memory().busy == 0


def test_a_tensor_may_be_closed_as_soon_as_it_is_submitted(runner):
    with runner.upload(X) as tensor:
        future = runner.submit({"x": tensor})
    assert_close(future.result()["y"], 2 * X)


def test_misuse_is_named(runner):
    tensor = runner.upload(X)
    with lahar.Runner(scaling(), "host") as stranger:
        mistakes = {
            "another engine": lambda: stranger.run({"x": tensor}),
            "cannot be viewed": lambda: tensor.view((7,)),
            "a view's shape must consist": lambda: tensor.view(("7", -1)),
            "there is no output .'y'.": lambda: runner.run({"x": X}, keep=[["y"]]),
            "there is no output 'z'": lambda: runner.run({"x": X}, keep=["z"]),
            "cannot be written into": lambda: runner.run({"x": X[:1]}, into={"y": tensor}),
            "but the tensor is int32": lambda: runner.run({"x": runner.empty((1, 1), "int32")}),
            "whole numbers": lambda: runner.empty((-1,)),
            "cannot be of type": lambda: runner.upload(["text"]),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(lahar.InputError, match=words):
                mistake()


def test_scopes_nest_and_close_last_first(runner, monkeypatch):
    closed, close = [], lahar.Tensor.close
    monkeypatch.setattr(lahar.Tensor, "close", lambda tensor: closed.append(tensor) or close(tensor))
    with runner.scope() as outer:
        with runner.scope() as inner:
            first, second = runner.upload(X), runner.empty((3,), "int32")
            kept = inner.keep(runner.run({"x": first}, keep=["y"])["y"])
            for_good = inner.keep(runner.upload(X))
        assert closed == [second, first]
        listed = {(t.name, t.shape, t.dtype.name, t.bytes) for t in runner.memory().tensors}
        assert listed == {("y", X.shape, "float32", 640), ("upload", X.shape, "float32", 640)}
        outer.keep(for_good)
    assert (kept.closed, for_good.closed) == (True, False)


async def test_a_scope_leaves_other_tasks_tensors_alone():
    made, entered = [], trio.Event()

    async def neighbour():
        await entered.wait()
        made.append(await engine.upload(X))

    async with lahar.open_engine("host") as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(neighbour)
            with engine.scope():
                entered.set()
                await until(made.__len__)
        assert not made[0].closed
    assert made[0].closed


def test_a_forgotten_tensor_and_a_forgotten_model_are_reclaimed(runner):
    runner.load(graph_of(lambda b, x: x @ rotation(32), x=("n", 32))).run({"x": runner.upload(X)}, keep=["y"])
    for _ in range(3):
        runner.memory()
        gc.collect()
    assert (runner.memory().busy, runner.memory().tensors) == (0, ())


def test_a_tensor_closed_between_its_check_and_its_run_is_refused_and_not_read(runner):
    tensor = runner.upload(X)

    class Closing:
        def __array__(self, dtype=None, copy=None):
            tensor.close()
            self.usurper = runner.upload(-X)
            return X

    with runner.load(graph_of(lambda b, x, z: x + z, x=("n", 32), z=("n", 32))) as model:
        with pytest.raises(lahar.DisposedError):
            model.run({"x": tensor, "z": Closing()})
        assert isinstance(model.submit({"x": X, "z": X}, keep=True).exception(), lahar.InputError)


@pytest.mark.no_device
def test_an_output_can_be_kept_by_a_thread_that_has_set_no_context_variable():
    with lahar.Runner(scaling(), "host") as runner, ThreadPoolExecutor(1) as pool:
        kept = pool.submit(runner.run, {"x": [[1, 2]]}, keep=["y"]).result()["y"]
        assert runner.download(kept).tolist() == [[2, 4]]


async def test_a_close_that_the_collector_makes_waits_until_the_engine_is_between_changes():
    def reading(tensor):
        with closing(tensor):
            yield

    async with lahar.open_engine("host") as engine:
        cycle = [reading(tensor := engine.empty((1000,)))]
        cycle += [cycle, next(cycle[0])]
        del cycle
        gc.collect()
        assert (tensor.closed, engine.memory().used) == (True, 4000)
        await until(lambda: not engine.memory().used)
