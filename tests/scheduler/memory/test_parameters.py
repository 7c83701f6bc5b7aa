"""Parameters: weights that are replaced without compiling, and whose old contents are never served."""

import contextlib
import gc
import random
import weakref

import numpy as np
import onnx
import pytest
import trio
import trio.testing

import lahar
from lahar.graphs.cache import fingerprints
from lahar.graphs.ir.primitives import Epoch, Parameter
from lahar.graphs.model.parameters import with_parameters
from lahar.scheduler.engine import devices_of
from lahar.scheduler.memory import packing, streaming_file
from lahar.scheduler.planning.planner import Planner
from lahar.workers.eager import ensure_task
from tests import conformance
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs, until
from tests.graphs import decoders
from tests.graphs.samples import graph_of, only_on

MIB = 1 << 20
X = normal(2, 256)


def matrix(seed):
    return normal(256, 256, seed=seed) / 16


def layers_of(*weights):
    def layers(b, x):
        for weight in weights:
            x = b.Tanh(x @ b.constant(weight)) + x
        return x

    return graph_of(layers, x=("n", 256))


def expected(*matrices, x=X):
    for each in matrices:
        x = np.tanh(x @ each) + x
    return {"y": x}


@pytest.fixture
def packed(monkeypatch):
    """The bytes of each weight that is packed, to stay or to be streamed."""
    sizes, pack = [], packing.pack
    for module in (packing, streaming_file):
        monkeypatch.setattr(module, "pack", lambda x, to, *given: sizes.append(to.nbytes) or pack(x, to, *given))
    return sizes


@pytest.mark.every_target
def test_replacing_repacks_only_what_derives_from_it_in_place_and_plans_nothing(load, packed, traces, monkeypatch):
    first, last = Parameter(matrix(0)), Parameter(matrix(2))
    runners = [load(layers_of(first, matrix(1), last)), load(layers_of(last, first))]
    for runner in runners:
        runner.run({"x": X})
    before = runners[0].memory()
    assert before.used == 3 * first.nbytes
    monkeypatch.setattr(Planner, "plan", None)
    traces.clear(), packed.clear()
    for seed in (3, 5):
        first.replace(a := matrix(seed)), last.replace(b := matrix(seed + 1))
        assert_close(runners[seed == 3].run({"x": X}), expected(b, a) if seed == 3 else expected(a, matrix(1), b), 1e-4)
    last.replace(b := matrix(9))
    assert_close(runners[0].run({"x": X}), expected(a, matrix(1), b), 1e-4)
    assert (packed, traces, runners[0].memory().used) == ([first.nbytes] * 5, [], before.used)


@only_on("discrete")
def test_the_weights_between_replaced_ones_are_left_as_they_are_by_staging(load):
    first, between, second, large = Parameter(X[0]), X[1], Parameter(X[0]), Parameter(matrix(0))

    def layers(b, x):
        return ((x + b.constant(first)) * between + b.constant(second)) @ b.constant(large)

    (runner := load(graph_of(layers, x=("n", 256)))).run({"x": X})
    first.replace(-X[0]), second.replace(2 * X[0]), large.replace(matrix(1))
    assert_close(runner.run({"x": X})["y"], ((X - X[0]) * between + 2 * X[0]) @ matrix(1), 1e-4)


@only_on("host")
def test_equal_parameters_stay_apart_and_take_a_copy_of_what_can_be_edited(load):
    one, other = Parameter(array := matrix(0)), Parameter(array)
    runners = [load(layers_of(x)) for x in (one, other, array)]
    for runner in runners:
        runner.run({"x": X})
    array[:] = matrix(1)
    one.replace(array)
    array[:] = 0
    for runner, seed in zip(runners, (1, 0, 0), strict=True):
        assert_close(runner.run({"x": X}), expected(matrix(seed)), 1e-4)


@pytest.mark.no_device
def test_contents_of_another_shape_or_type_are_refused():
    for contents in (normal(3), np.zeros(2)):
        with pytest.raises(lahar.InputError, match=r"is float32 \(2,\), so it cannot become"):
            Parameter(normal(2)).replace(contents)
    with pytest.raises(lahar.InputError, match="cannot be of type"):
        Parameter(np.array(["text"]))
    with pytest.raises(lahar.GraphError, match="no constant 'w'"):
        with_parameters(layers_of(), ["w"])


@only_on("host")
def test_a_graph_is_saved_with_the_present_contents(load, tmp_path):
    graph = layers_of(weight := Parameter(matrix(0)))
    weight.replace(matrix(1))
    lahar.save(graph, tmp_path / "model")
    assert_close(load(lahar.load(tmp_path / "model")).run({"x": X}), expected(matrix(1)), 1e-4)


def quantized(b, x, codes, scale):
    return x @ b.DequantizeLinear(codes, scale)


FEW_CODES, ALL_CODES = (np.random.default_rng(0).integers(-n, n, (256, 32), np.int8) for n in (2, 128))
IMAGE, FILTERS = normal(1, 16, 24, 24), normal(16, 16, 3, 3)

LOOKED_INTO = {
    "a literal": (lambda b, x, s: x * s + s, X, [np.float32(0)], [np.float32(2.5)]),
    "an exponent": (lambda b, x, n: b.Pow(b.Abs(x), n), X, [np.float32(2)], [np.float32(0.5)]),
    "a shape": (lambda b, x, shape: b.Reshape(x, shape), X, [[4, 128]], [[16, 32]]),
    "a shape with the input's": (lambda b, x, n: b.Tile(x, b.Shape(x) / [2, 256] * n), X, [[1, 2]], [[3, 1]]),
    "an index": (lambda b, x, n: b.Gather(x, n, axis=1), X, [np.int64(3)], [np.int64(-7)]),
    "a scale": (lambda b, x, w, s: x @ w * s, X, [matrix(0), X[0] ** 0], [matrix(1) * 1e-30, X[0] * 1e30]),
    "filters": (lambda b, x, w: b.Conv(x, w), IMAGE, [FILTERS], [FILTERS * 1e30]),
    "codes": (quantized, X, [FEW_CODES, np.float32(1)], [ALL_CODES, np.float32(0.1)]),
    "integers": (lambda b, x, w: b.MatMulInteger(x, w), np.uint8(X > 0) * 100, [FEW_CODES], [ALL_CODES]),
}
"""A function, its input, and two sets of weights. What the first allows a compiler to do, the second forbids."""


@pytest.mark.parametrize("name", LOOKED_INTO)
def test_a_program_that_suited_the_old_contents_is_right_for_the_new(load, name):
    function, x, *contents = LOOKED_INTO[name]

    def graph_with(add, weights):
        return graph_of(lambda b, x: function(b, x, *(add(b, w) for w in weights)), x=(x.dtype.type, *x.shape))

    parameters = [Parameter(np.array(array)) for array in contents[0]]
    runner = load(graph_with(lahar.GraphBuilder.constant, parameters))
    for arrays in contents:
        for parameter, array in zip(parameters, arrays, strict=True):
            parameter.replace(np.array(array))
        model = as_onnx(graph_with(lahar.GraphBuilder.constant, arrays))
        assert_close(runner.run({"x": x}), onnxruntime_outputs(model, {"x": x}), 1e-4)


@only_on("vulkan")
def test_fp16_no_longer_narrows_what_has_grown_out_of_its_range(load):
    if "float16" not in load.target.widths:
        pytest.skip("this device has no fp16 storage")
    weight = Parameter(matrix(0))
    runner = load(graph_of(lambda b, x: x @ b.constant(weight), x=("n", 256)), precision="fp16")
    runner.run({"x": X})
    weight.replace(matrix(0) * 1e9)
    assert_close(runner.run({"x": X})["y"], X @ (matrix(0) * 1e9), 1e-2)


def test_a_branch_a_count_and_a_loops_weights_follow_their_parameters(load):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[3] x) => (float[] y) <bool c = {1}, bool on = {1}, int64 n = {2}, float[3] w = {1, 2, 3}> {
        h = If(c) <then_branch = a () => (float[] p) { p = Neg(x) }, else_branch = b () => (float[] q) { q = Exp(x) }>
        y = Loop(n, on, h) <body = step (int64 i, bool go, float[3] u) => (bool more, float[3] v) {
            more = Identity(on) v = Mul(u, w) }> }""")
    graph, parameters = with_parameters(lahar.load(model), ["c", "on", "n", "w"])
    runner, feeds = load(graph), {"x": normal(3)}
    for name, contents in {"c": True, "w": normal(3), "n": 5, "on": False}.items():
        for value in [contents, False] if name == "c" else [contents]:
            parameters[name].replace(array := np.array(value))
            next(x for x in model.graph.initializer if x.name == name).CopyFrom(
                onnx.numpy_helper.from_array(array, name)
            )
            assert_close(runner.run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.slow
def test_a_decoder_whose_weights_are_all_parameters_decodes_with_a_state(load):
    reference = decoders.Reference(plain := decoders.spelled_out())
    graph, parameters = with_parameters(plain, [name for name, x in plain.constants.items() if x.dtype.kind == "f"])
    runner = load(graph)
    for parameter in parameters.values():
        parameter.replace(np.ones(parameter.shape, parameter.dtype))
    with runner.state() as state:
        runner.run(decoders.Reference(plain).feeds(3, 0), state=state)
    for name, parameter in parameters.items():
        parameter.replace(plain.constants[name])
    with runner.state() as state:
        for new in (3, 1, 1):
            feeds = reference.feeds(new, 0)
            assert_close(runner.run(feeds, state=state), reference.run(feeds), 1e-3)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("kind", "every"),
    [("host", 10), pytest.param("host", 1, marks=pytest.mark.slow), pytest.param("vulkan", 1, marks=pytest.mark.slow)],
)
def test_onnxs_node_cases_are_right_after_all_their_inputs_were_other_parameters(kind, every, shared_runners):
    wrong = {}
    for case in conformance.cases()[::every]:
        (inputs, outputs), model = case.data_sets[0], onnx.ModelProto()
        model.CopyFrom(case.model)
        arrays = {x.name: conformance._array(given) for x, given in zip(model.graph.input, inputs, strict=True)}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.ones_like(x), n) for n, x in arrays.items())
        model.graph.ClearField("input")
        try:
            graph, parameters = with_parameters(lahar.load(model), arrays)
            with shared_runners(kind).load(graph) as runner:
                with contextlib.suppress(lahar.InputError, lahar.GraphError):  # Ones need not suit the operator.
                    runner.run({})
                for name, array in arrays.items():
                    parameters[name].replace(array)
                for got, wanted in zip(runner.run({}).values(), map(conformance._array, outputs), strict=True):
                    conformance._assert_right(case, got, wanted)
        except Exception as error:
            if conformance.outcome(shared_runners(kind), case) != "unsupported":
                wrong[case.name] = repr(error)[:200]
    assert wrong == {}


def test_the_caches_on_disk_serve_the_program_and_never_the_contents(cache, traces, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)
    for seed in range(2):
        with lahar.Runner(layers_of(Parameter(matrix(seed))), "vulkan") as runner:
            assert_close(runner.run({"x": X}), expected(matrix(seed)), 1e-4)
    assert len(traces) == 1
    assert not list(cache.rglob("weights/*"))


def test_streamed_parameters_are_repacked_one_by_one(device, packed):
    matrices = [matrix(seed) for seed in range(12)]
    parameters = list(map(Parameter, matrices))
    with lahar.Runner(layers_of(*parameters), device, memory_limit=2 * MIB, stream_weights=True) as runner:
        runner.run({"x": X})
        for number, parameter in enumerate(parameters):
            packed.clear()
            matrices[number] = matrix(20 + number)
            parameter.replace(matrices[number])
            assert_close(runner.run({"x": X}), expected(*matrices), 1e-3)
            assert packed == [parameter.nbytes]


@pytest.mark.parametrize("limit", [None, 2 * MIB], ids=["resident", "streamed"])
async def test_a_run_in_flight_keeps_the_old_contents_and_the_next_waits_for_the_new(device, limit, monkeypatch):
    parameters, results = [Parameter(matrix(seed)) for seed in range(12)], {}

    async def run(name):
        results[name] = await model.run({"x": X})

    async with lahar.open_engine(device, memory_limit=limit) as engine, trio.open_nursery() as nursery:
        model = await engine.load(layers_of(*parameters), stream_weights=True)
        await model.run({"x": X})
        backend, reached, go_on = devices_of(engine)[0].backend, trio.Event(), trio.Event()
        execute = backend.execute

        async def paused(*arguments):
            await ensure_task()
            if not reached.is_set():
                reached.set()
                await go_on.wait()
            return await execute(*arguments)

        monkeypatch.setattr(backend, "execute", paused)
        nursery.start_soon(run, "old")
        await reached.wait()
        for seed, parameter in enumerate(parameters, 20):
            parameter.replace(matrix(seed))
        nursery.start_soon(run, "new")
        await trio.testing.wait_all_tasks_blocked(0.05)
        go_on.set()
        await until(lambda: len(results) == 2)
    assert_close(results["old"], expected(*map(matrix, range(12))), 1e-3)
    assert_close(results["new"], expected(*map(matrix, range(20, 32))), 1e-3)


STAGED = """<ir_version: 10, opset_import: ["": 18]>
    g (float[2, 256] x, int64 n) => (float[] y) <float[1] w = {0}, float[1] v = {0}, bool on = {1}> {
    h = MatMul(x, w)
    z = Loop(n, on, h) <body = step (int64 i, bool go, float[2, 256] a) => (bool more, float[2, 256] b) {
        more = Identity(on) c = MatMul(a, v) b = Tanh(c) }>
    y = MatMul(z, w) }"""


def staged_graph():
    model = onnx.parser.parse_model(STAGED)
    for seed, name in enumerate("wv"):
        model.graph.initializer[seed].CopyFrom(onnx.numpy_helper.from_array(matrix(seed), name))
    graph, parameters = with_parameters(lahar.load(model), "wv")
    return graph, parameters["w"], parameters["v"]


def staged_answer(w, v, count):
    h = X @ w
    for _ in range(count):
        h = np.tanh(h @ v)
    return {"y": h @ w}


@pytest.mark.parametrize("count", [2, 6], ids=["one at a time", "repeated"])
async def test_each_run_sees_the_contents_that_it_began_with_in_all_its_stages(device, count, monkeypatch):
    """Every submission of the first run is followed by a replacement, and by a rival run."""
    (graph, w, v), seeds, results = staged_graph(), [0], {}

    async def run(seed):
        w.replace(matrix(seed)), v.replace(matrix(seed + 1))
        results[seed] = await model.run({"x": X, "n": count})

    async with lahar.open_engine(device) as engine, trio.open_nursery() as nursery:
        model, backend = await engine.load(graph), devices_of(engine)[0].backend
        await model.run({"x": X, "n": count})
        execute = backend.execute

        async def with_a_rival(*arguments):
            await ensure_task()
            if len(seeds) < 5:
                seeds.append(2 * len(seeds))
                nursery.start_soon(run, seeds[-1])
                await trio.testing.wait_all_tasks_blocked()
            return await execute(*arguments)

        monkeypatch.setattr(backend, "execute", with_a_rival)
        await run(0)
    assert len(results) == 5
    for seed, outputs in results.items():
        assert_close(outputs, staged_answer(matrix(seed), matrix(seed + 1), count), 1e-3)


def test_a_repack_that_fails_halfway_leaves_nothing_mixed_for_an_older_run(load, monkeypatch):
    first, last, pack = Parameter(matrix(0)), Parameter(matrix(1)), packing.pack
    (runner := load(layers_of(first, last))).run({"x": X})
    older = Epoch.current
    first.replace(matrix(2)), last.replace(matrix(3))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(packing, "pack", lambda *arguments: pack(*arguments) or 1 / 0)
        runner.run({"x": X})
    with monkeypatch.context() as patch:
        patch.setattr(Epoch, "current", older)
        assert_close(runner.run({"x": X}), expected(matrix(0), matrix(1)), 1e-4)
    assert_close(runner.run({"x": X}), expected(matrix(2), matrix(3)), 1e-4)


@pytest.fixture
def no_collector():
    gc.collect()  # The traceback of an earlier test's failed run holds an epoch.
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
async def test_graphs_of_the_same_parameters_hold_one_copy_and_let_go_of_all_when_closed(device):
    def graph(rows):
        return graph_of(
            lambda b, x: b.Tanh(x @ b.Transpose(b.constant(weights[0]))) @ b.constant(weights[1]), x=(rows, 256)
        )

    arrays = [matrix(seed) for seed in range(3)]
    for array in arrays:
        array.flags.writeable = False
    weights = [Parameter(arrays[0].T), Parameter(arrays[1])]
    assert weights[0].now.contents.base is arrays[0]
    *kept, replaced = map(weakref.ref, [*weights, arrays[2], *arrays[:2]])
    async with lahar.open_engine(device) as engine:
        models = {rows: await engine.load(graph(rows)) for rows in (1, 40, "n")}
        for rows in models:
            await models[rows].run({"x": normal(3 if rows == "n" else rows, 256)})
        assert engine.memory().used == 2 * weights[0].nbytes
        weights[1].replace(arrays[2])
        del arrays, array
        assert replaced() is None, "idle models keep no old contents"
        weights.clear()
        while models:
            models.popitem()[1].close()
        await until(lambda: not any(reference() is not None for reference in kept))
        assert engine.memory().used == 0


def test_a_block_with_other_parameters_is_not_traced_again(cache, traces):
    for first in (0, 5):
        matrices = [matrix(seed) for seed in range(first, first + 5)]
        with lahar.Runner(layers_of(*map(Parameter, matrices)), "vulkan") as runner:
            assert_close(runner.run({"x": X}), expected(*matrices), 1e-3)
    assert len(traces) == 1


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))])
async def test_loading_running_replacing_and_closing_in_any_order_is_right_and_leaks_nothing(device, seed):
    """Odd seeds have less memory than weights, so that all the models stream."""
    rng, tight = random.Random(seed), seed % 2
    weights = [*map(matrix, range(6)), *(Parameter(matrix(n)) for n in range(4, 10))]
    known, models = {x: matrix(n) for n, x in enumerate(weights[6:], 4)}, {}

    async def run(model, rows):
        x, matrices = normal(rows, 256), [known[w] if isinstance(w, Parameter) else w for w in models[model]]
        assert_close(await model.run({"x": x}), expected(*matrices, x=x), 1e-3)

    async with lahar.open_engine(device, memory_limit=2 * MIB if tight else None) as engine:
        for _ in range(60):
            action = rng.choice(["load", "run", "run", "replace", "close", "more", "less"]) if models else "load"
            if action == "load":
                own = rng.choice([*models.values(), *[rng.choices(weights, k=rng.randint(1, 8))] * 3])
                models[await engine.load(layers_of(*own), stream_weights=bool(tight or rng.random() < 0.5))] = own
            elif action == "run":
                async with trio.open_nursery() as nursery:
                    for model in rng.choices(list(models), k=3):
                        nursery.start_soon(run, model, rng.choice([2, 2, 40]))
            elif action == "replace":
                known[parameter := rng.choice(list(known))] = matrix(rng.randrange(1000))
                parameter.replace(known[parameter])
            elif action == "close" and rng.random() < 0.7:
                (model := rng.choice(list(models))).close()
                del models[model]
            elif action == "more":
                await devices_of(engine)[0].weights.stream_more()
            elif action == "less":
                devices_of(engine)[0].weights.stream_less()
            distinct = {id(weight) for own in models.values() for weight in own}
            assert engine.memory().used <= len(distinct) * weights[0].nbytes
        for model in models:
            model.close()
        assert engine.memory().busy == 0
