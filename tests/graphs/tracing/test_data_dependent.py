from contextlib import suppress

import numpy as np
import onnx
import pytest
import trio

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.tracing import tracer
from tests.answers import assert_agrees, assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import agrees, computed, graph_of, only_on, rotation


def inner(start):
    """A draft for a subgraph, whose names differ from those around it."""
    d = Draft()
    d.nodes += [onnx.helper.make_node("Constant", [], [f"unused{start}_{n}"], value_int=0) for n in range(start)]
    return d


def test_if_follows_computed_data_and_each_branch_is_traced_once(load, traces):
    d, yes, no = Draft(), inner(10), inner(20)
    x = d.Relu(d.input("x", "float32", ("n",)))
    branches = {"then_branch": yes.model(a=yes.Neg(x)).graph, "else_branch": no.model(b=no.Concat(x, x, axis=0)).graph}
    runner = load(model := d.model(y=d.If(d.Greater(d.ReduceSum(x), 9.0), **branches)))
    for size in (10, 50, 11, 60):
        assert_agrees(runner, model, {"x": normal(size)})
    assert len(traces) == 3


def looping():
    """Doubles and grows a vector until its sum passes a limit, and stacks the sums."""
    d, body = Draft(), inner(10)
    d.input("limit", "float32", ())
    turn, _, state = (
        body.input("i", "int64", ()),
        body.input("going", "bool", ()),
        body.input("state", "float32", ("m",)),
    )
    total = body.ReduceSum(state, keepdims=0)
    grown = body.Concat(state, body.Unsqueeze(body.Cast(turn, to=1), [0]), axis=0)
    graph = body.model(more=body.Less(total, "limit"), next=grown, sum=(total, "float32", ())).graph
    final, sums = d.Loop(
        d.input("most", "int64", ()), np.array(True), d.input("x", "float32", ("n",)), body=graph, outputs=2
    )
    return d.model(final=d.Neg(final), sums=sums)


@pytest.mark.parametrize(("limit", "most"), [(1e9, 0), (1e9, 1), (20, 99), (1e9, 75)])
def test_a_loop_carries_growing_values_and_stacks_its_scan_outputs(load, traces, limit, most):
    runner = load(looping())
    idle = runner.memory().busy
    assert_agrees(runner, looping(), {"limit": np.array(limit, "f4"), "most": np.array(most), "x": normal(3)})
    assert len(traces) < 8
    runner.close()
    assert runner._thread.call(runner._thread.engine.memory).busy == idle


def test_a_scan_takes_any_axis_and_direction(load):
    d, body = Draft(), inner(10)
    total = body.Add(body.input("sum", "float32", (2,)), body.input("item", "float32", (2,)))
    graph = body.model(carried=total, emitted=(body.Neg(total), "float32", (2,))).graph
    ways = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    last, every = d.Scan(normal(2), d.input("x", "float32", (2, "n")), body=graph, num_scan_inputs=1, outputs=2, **ways)
    assert_agrees(load(model := d.model(last=last, every=every)), model, {"x": normal(2, 11)})


def test_a_count_that_is_read_back_stays_symbolic_and_the_result_may_be_kept(load, traces):
    runner = load(
        graph_of(lambda b, x: b.Compress(x @ rotation(4), b.ReduceSum(x, [1], keepdims=0) > 0, axis=0), x=("n", 4))
    )
    for rows in (40, 41, 90, 200):
        x = normal(rows, 4)
        with runner.run({"x": x}, keep=["y"])["y"] as kept:
            assert_close(runner.download(kept), (x @ rotation(4))[x.sum(1) > 0])
    assert len(traces) == 2
    assert runner.run({"x": -abs(x)})["y"].shape == (0, 4)


async def test_staged_runs_that_wait_on_one_another_end(device):
    graph = graph_of(lambda b, x: b.Gather(x + 1, b.NonZero(x > 0)), x=("n",))
    x, outcomes = normal(20_000), []

    async def run():
        try:
            assert_close((await model.run({"x": x}))["y"], x[None, x > 0] + 1)
            outcomes.append("right")
        except lahar.OutOfMemoryError:
            outcomes.append("refused")

    async with lahar.open_engine(device, memory_limit=(8 if device == "host" else 1) << 20) as engine:
        model = await engine.load(graph)
        with trio.fail_after(100):
            async with trio.open_nursery() as nursery:
                for _ in range(12):
                    nursery.start_soon(run)
    assert (len(outcomes), "right" in outcomes) == (12, True)


@pytest.mark.no_device
async def test_staged_runs_that_wait_for_a_later_stages_weights_end():
    def layers(b, x, m):
        carried = b.Exp(x)
        return (carried + b.ReduceSum(b.Cast(b.NonZero(m * b.ReduceMax(carried)), to="f4"))) @ normal(1 << 16, 8)

    graph = graph_of(layers, x=(1 << 16,), m=(4,))
    ended = []

    async def run():
        with suppress(lahar.OutOfMemoryError):
            await model.run({"x": np.zeros(1 << 16), "m": np.ones(4)})
        ended.append(True)

    async with lahar.open_engine("host", memory_limit=3600 << 10) as engine:
        model = await engine.load(graph)
        with trio.move_on_after(20):
            async with trio.open_nursery() as nursery:
                for _ in range(8):
                    nursery.start_soon(run)
    assert len(ended) == 8


def test_the_host_takes_only_the_layer_that_it_must(load):
    runner = load(graph_of(lambda b, x: b.Unique(b.Round(x), name="unique") * 2, x=("n",)))
    assert_close(runner.run({"x": normal(50)})["y"], 2 * np.unique(normal(50).round()))
    assert load.kind == "host" or runner.plan({"x": normal(50)}).host_layers == ("unique",)


@only_on("vulkan", "host")
def test_sorting_and_scattering_agree_with_onnxruntime(load):
    def layers(b, x, rows):
        scattered = [
            b.ScatterElements(x, rows, b.Slice(x, [0], [20], [1]), axis=1, reduction=how) for how in ("add", "max")
        ]
        return *b.TopK(x, [30], outputs=2), *b.TopK(x, [2], axis=0, largest=0, outputs=2), *scattered, b.CumSum(x, 1)

    rows = np.random.default_rng(0).integers(-9, 9, (3, 20))
    agrees(load, layers, x=normal(3, 37).round(1), rows=rows)


@only_on("vulkan", "host")
def test_suppression_follows_a_long_chain_of_overlaps(load):
    starts = np.arange(40, dtype="f4")[:, None] * [0, 0.4, 0, 0.4] + [0, 0, 1, 1]
    scores = np.stack([np.linspace(1, 0.1, 40), np.random.default_rng(0).random(40)])
    agrees(
        load,
        lambda b, x, s: b.NonMaxSuppression(x, s, [15], [0.3], [0.15]),
        x=np.float32([starts]),
        s=np.float32([scores]),
    )


@only_on("vulkan", "host")
@pytest.mark.parametrize(
    ("op", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.5}),
        ("LSTM", 4, {"clip": 0.5}),
    ],
)
def test_recurrent_layers_agree_in_both_directions_at_any_length(load, traces, op, gates, options):
    d, parts = Draft(), 1 + (op == "LSTM")
    x, lengths = d.input("x", "float32", ("time", 3, 5)), d.input("lengths", "int32", (3,))
    weights = normal(2, gates * 11, 5) / 2, normal(2, gates * 11, 11) / 3, normal(2, gates * 22)
    extras = [normal(2, 3, 11, seed=seed) for seed in range(parts)] + [normal(2, 33)] * (op == "LSTM")
    results = getattr(d, op)(
        x, *weights, lengths, *extras, hidden_size=11, direction="bidirectional", outputs=1 + parts, **options
    )
    runner = load(model := d.model(**{f"y{number}": y for number, y in enumerate(results)}))
    for time in (4, 9):
        assert_agrees(runner, model, {"x": normal(time, 3, 5), "lengths": np.int32([time, 1, 3])}, 1e-4)
    assert len(traces) == 1


def test_random_numbers_have_their_distributions_and_differ_between_runs(load):
    def layers(b, x):
        return {"uniform": b.RandomUniformLike(x), "other": b.RandomUniformLike(x), "normal": b.RandomNormalLike(x)}

    runner, feeds = load(graph_of(layers, x=("n",))), {"x": np.zeros(50_000, "f4")}
    first, second = runner.run(feeds), runner.run(feeds)
    assert np.abs(np.sort(first["uniform"]) - np.linspace(0, 1, 50_000)).max() < 0.015
    assert np.allclose(
        np.quantile(first["normal"], [0.02275, 0.15866, 0.5, 0.84134, 0.97725]), [-2, -1, 0, 1, 2], atol=0.08
    )
    series = [*first.values(), *second.values(), np.roll(first["uniform"], 1)]
    assert np.abs(np.corrcoef(series) - np.eye(7)).max() < 0.03


def test_a_seed_repeats_the_series_on_any_device(load, shared_runners):
    graph = graph_of(lambda b, x: b.Bernoulli(x, seed=7.0), x=(999,))
    with shared_runners("host").load(graph) as other:
        ours, theirs = ([r.run({"x": np.full(999, 0.3)})["y"].tolist() for _ in range(2)] for r in (load(graph), other))
    assert ours == theirs
    assert ours[0] != ours[1]
    assert 0.25 < np.mean(ours) < 0.35


@pytest.mark.parametrize(
    "layers",
    [
        lambda b, x, i: b.GatherElements(x, i),
        lambda b, x, i: b.GatherND(x, i),
        lambda b, x, i: b.ScatterND(x, i, [1.0]),
        lambda b, x, i: b.ScatterElements(x, i, [[1.0, 1.0]]),
    ],
)
def test_any_index_out_of_range_is_an_input_error(load, layers):
    with pytest.raises(lahar.InputError, match="out of range"):
        computed(load, layers, x=normal(3, 3), i=np.array([[0, 3]]))


def nested(op, depth):
    """So many Ifs, Loops or Scans inside one another, around one Add."""
    make, value = onnx.helper.make_node, onnx.helper.make_empty_tensor_value_info
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[1] x, int64 n, bool go) => (float[1] y0) { y0 = Identity(x) }""")
    graph = model.graph
    for level in range(depth):
        y, inner = f"y{level}", f"y{level + 1}"
        inputs = {"If": [], "Loop": [f"i{level}", f"go{level}", f"x{level}"], "Scan": [f"x{level}", f"row{level}"]}[op]
        body = onnx.helper.make_graph(
            [], "body", map(value, inputs), map(value, [f"go{level}"] * (op == "Loop") + [inner])
        )
        other = onnx.helper.make_graph([make("Neg", ["x"], [f"e{level}"])], "else", [], [value(f"e{level}")])
        del graph.node[:]
        graph.node.append(
            {
                "If": make("If", ["go"], [y], else_branch=other, then_branch=body),
                "Loop": make("Loop", ["n", "", "x"], [y], body=body),
                "Scan": make("Scan", ["x", "x"], [y], body=body, num_scan_inputs=1),
            }[op]
        )
        graph = next(x.g for x in graph.node[0].attribute if x.name in ("body", "then_branch"))
    graph.node.append(make("Add", ["x", "x"], [f"y{depth}"]))
    return model


@pytest.mark.timeout(120)
@pytest.mark.parametrize("op", ["If", "Loop", "Scan"])
def test_subgraphs_nest_as_deep_as_the_limit_and_no_deeper(load, op, tmp_path):
    lahar.save(lahar.load(nested(op, 30).SerializeToString()), tmp_path / "deep.lahar")
    assert load(tmp_path / "deep.lahar").run({"x": [3], "n": 1, "go": True})["y0"].tolist() == [6]
    for too_deep in (nested(op, 400), nested(op, 40).SerializeToString()):
        with pytest.raises(lahar.FormatError, match="nest"):
            lahar.load(too_deep)


@pytest.mark.parametrize(
    "nested",
    [
        "If(d) <then_branch = t () => (float[12] o) { W o = Mul(x, w) }, else_branch = e () => (o) { o = Neg(x) }>",
        "Loop(n, , x) <body = b (int64 i, bool c0, float[12] s) => (c1, o) { W c1 = Identity(c0) o = Add(s, w) }>",
        "Scan(x, z) <num_scan_inputs = 1, body = b (float[12] s, float[12] row) => (o) { W o = Add(s, w) }>",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_weights_of_one_name_in_subgraphs_of_both_branches_stay_apart(load, nested):
    def branch(number):
        return "r = " + nested.replace("W", f"w = Constant <value = float[12] {{{', '.join([number] * 12)}}}> ()")

    model = parsed(f"""
        g (float[12] x, float[2, 12] z, bool c, bool d, int64 n) => (float[12] y) {{
            y = If(c) <
                then_branch = yes () => (float[12] r) {{ {branch("2.0")} }},
                else_branch = no () => (float[12] r) {{ {branch("100.0")} }}
            >
        }}""")
    runner, feeds = load(model), {"x": normal(12), "z": normal(2, 12), "d": np.array(True), "n": np.array(3)}
    for taken in (True, False, True):
        assert_agrees(runner, model, feeds | {"c": np.array(taken)})


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')


@pytest.mark.parametrize("trips", [(0, 3, 0, 6), (3, 0)])
def test_a_loop_that_does_not_run_gives_scan_outputs_of_the_type_that_its_body_would(load, trips):
    model = parsed("""g (int64 n, int64[2] k) => (z, y) {
        z = Loop(n, "") <body = b (int64 i, bool c) => (d, s) { d = Identity(c) j = Add(i, k) s = Cast <to = 6> (j) }>
        y = Cast <to = 1> (z)
    }""")
    runner = load(model)
    for n in trips:
        assert_agrees(runner, model, {"n": np.array(n), "k": np.array([10, 20])})


def test_a_loop_that_branches_on_its_counter_and_a_feed_is_not_traced_for_each_iteration(load, traces):
    model = parsed("""g (int64 n, int64 k, float[4] x) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] a) => (d, e) {
            d = Identity(c) early = Less(i, k)
            e = If(early) <then_branch = t () => (u) { u = Add(a, x) }, else_branch = f () => (v) { v = Neg(a) }>
        }>
    }""")
    runner = load(model)
    assert_agrees(runner, model, {"n": np.array(30), "k": np.array(11), "x": normal(4)})
    assert len(traces) < 8
    for k in (0, 12, 29, 40, -1):
        assert_agrees(runner, model, {"n": np.array(30), "k": np.array(k), "x": normal(4)})


def test_shape_arithmetic_that_divides_by_zero_gives_zero_as_a_kernel_does(load):
    graph = graph_of(lambda b, x: b.Shape(x) / np.array([2, 0]), x=("n", 4))
    assert load(graph).run({"x": normal(6, 4)})["y"].tolist() == [3, 0]


def test_a_stage_is_traced_again_if_a_type_that_nothing_declares_has_changed(load):
    """The body has a cut, so the type of its scan output cannot be told until it has run."""
    model = parsed("""g (int64 n, int64[2] k) => (y) {
        z = Loop(n, "") <body = b (int64 i, bool c) => (d, s) { d = Identity(c) j = Add(i, k) s = NonZero(j) }>
        flat = Constant <value_ints = [-1]> () f = Reshape(z, flat) y = Cast <to = 1> (f)
    }""")
    runner = load(model)
    for n in (0, 2):
        assert runner.run({"n": np.array(n), "k": np.array([10, 20])})["y"].tolist() == [0, 1] * n


def test_a_models_names_may_look_like_those_that_tracing_makes_up(load):
    model = parsed("""g (float[6] x, int64[2] s, int64[2] "r#1", float[6] "next/x", int64 n) => (y, z, t) {
        [r] y = Reshape(x, s)
        z = Neg("r#1")
        t = Loop(n, , x) <body = b (int64 i, bool c, a) => (d, e) {
            d = Identity(c) p = Add(a, x) e = Mul(p, "next/x")
        }>
    }""")
    feeds = {"x": normal(6), "s": np.array([2, 3]), "r#1": np.array([3, 2]), "next/x": normal(6, seed=1)}
    assert_agrees(load(model), model, feeds | {"n": np.array(5)})


def test_every_element_of_a_draw_is_random_the_first_too(load):
    runner = load(graph_of(lambda b, x: b.RandomUniformLike(x, seed=1.0), x=(3,)))
    draws = np.stack([runner.run({"x": normal(3)})["y"] for _ in range(200)])
    assert abs(draws.mean(0) - 0.5).max() < 0.08
    assert abs(np.corrcoef(draws.T) - np.eye(3)).max() < 0.3


def masking():
    """As PyTorch exports `y[mask] = x[mask] * z[mask]`, with a second mask and its cut between the first one's uses."""
    d = Draft()
    x, z = d.Neg(d.input("x", "float32", (2, "n"))), d.input("z", "float32", (2, "n"))
    mask, other = d.Greater(x, 0.0), d.Greater(z, 0.0)

    def places(condition):
        return d.Transpose(d.NonZero(condition))

    left, between = d.GatherND(x, places(mask)), d.GatherND(x, places(other))
    product = d.Mul(left, d.GatherND(z, places(mask)))
    return d.model(y=d.ScatterND(x, places(d.Expand(mask, d.Shape(x))), product), between=between)


def test_the_nonzeros_of_one_mask_take_one_cut_and_each_stage_is_traced_once(load, monkeypatch):
    traced, original = [], tracer.trace_once
    monkeypatch.setattr(tracer, "trace_once", lambda stage, *a, **k: traced.append(stage) or original(stage, *a, **k))
    runner, random = load(masking()), np.random.default_rng(0)
    for n in (20, 31, 24):
        assert_agrees(runner, masking(), {name: random.normal(size=(2, n)).astype("f4") for name in "xz"})
    assert len(traced) == 3
    for x in (1, -1):
        assert_agrees(runner, masking(), {"x": np.full((2, 5), x, "f4"), "z": normal(2, 5)})


def test_a_mask_that_is_expanded_is_counted_again(load):
    d = Draft()
    x = d.input("x", "float32", ("m", "n"))
    mask = d.Greater(d.ReduceSum(x, [0]), 0.0)
    model = d.model(row=d.NonZero(mask), all=d.NonZero(d.Expand(mask, d.Shape(x))))
    runner = load(model)
    for rows in (1, 3, 1):
        assert_agrees(runner, model, {"x": normal(rows, 9)})


def test_requests_whose_masks_have_other_counts_share_a_batch(load, caplog):
    items = [{"x": normal(2, 3, seed=seed), "z": normal(2, 3, seed=seed % 2 + 10)} for seed in range(8)]
    for outputs, item in zip(load(masking()).stream(items, max_delay=1000), items, strict=True):
        assert_close(outputs, onnxruntime_outputs(masking(), item))
    assert caplog.text == ""


def test_a_loop_counts_its_mask_again_in_each_iteration(load):
    d, body = Draft(), inner(10)
    _, going, x = body.input("i", "int64", ()), body.input("go", "bool", ()), body.input("carried", "float32", ("m",))
    mask = body.Greater(x, 0.0)
    left, right = (body.GatherND(y, body.Transpose(body.NonZero(mask))) for y in (x, body.Neg(x)))
    graph = body.model(more=body.Identity(going), next=body.Sub(body.Sub(left, right), 1.0)).graph
    model = d.model(y=d.Loop(np.array(3), np.array(True), d.input("x", "float32", ("n",)), body=graph))
    assert_agrees(load(model), model, {"x": np.linspace(-1, 2, 30, dtype="f4")})
