import copy
import pickle

import networkx as nx
import numpy as np
import onnx
import pytest

import lahar
from tests.answers import assert_close, normal
from tests.graphs.samples import computed, graph_of, only_on

W, X = normal(4, 3), normal(5, 4)


def drawn():
    dag = nx.DiGraph()
    dag.add_node("y", op="Relu")
    dag.add_node("x", op="Input", attributes={"dtype": "float32", "shape": ("batch", 4)})
    dag.add_node("w", op="Constant", attributes={"value": W})
    dag.add_node("h", op="MatMul", inputs=["x", "w"])
    dag.add_edge("h", "y")
    return dag


@pytest.fixture
def graph():
    return lahar.Graph.from_networkx(drawn(), outputs=["y"])


def test_a_drawn_graph_runs_and_describes_itself(load, graph):
    assert graph.inputs == {"x": (np.float32, ("batch", 4))}
    assert graph.outputs == {"y": (np.float32, ("batch", 3))}
    assert (list(graph.constants), graph.constant_bytes) == (["w"], 48)
    assert nx.is_frozen(graph.dag)
    assert set(graph.dag.edges) == {("x", "h"), ("w", "h"), ("h", "y")}
    assert_close(load(graph).run({"x": X}), {"y": np.maximum(X @ W, 0)})


def test_an_edited_copy_works_and_leaves_the_original_alone(load, graph):
    dag = graph.dag.copy()
    dag.nodes["w"]["attributes"]["value"] = 2 * W
    dag.add_node("minus", op="Neg", inputs=["h"])
    dag.nodes["y"]["inputs"][0] = "minus"
    assert_close(load(lahar.Graph.from_networkx(dag)).run({"x": X}), {"y": np.maximum(-2 * X @ W, 0)})
    assert_close(load(lahar.Graph.from_networkx(graph.dag)).run({"x": X}), {"y": np.maximum(X @ W, 0)})


@pytest.mark.no_device
def test_an_edit_of_the_frozen_dag_never_reads_back(graph):
    node = graph.dag.nodes["y"]
    for edit in (lambda: node.update(op="Neg"), lambda: node.pop("op"), graph.dag.graph.clear):
        with pytest.raises(lahar.GraphError, match=r"graph.dag.copy\(\)"):
            edit()
    node["inputs"][0] = node["attributes"]["alpha"] = "x"
    assert (node["op"], node["inputs"], node["attributes"]) == ("Relu", ["h"], {})


@only_on("host")
@pytest.mark.parametrize(
    "copied",
    [nx.DiGraph, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to_directed()],
)
def test_every_kind_of_copy_of_the_dag_can_be_edited(load, graph, copied):
    dag = copied(graph.dag)
    dag.add_node("minus", op="Neg", inputs=["h"])
    dag.nodes["y"]["op"], dag.nodes["y"]["inputs"][0] = "Identity", "minus"
    dag.nodes["w"]["attributes"]["value"] = 2 * W
    assert_close(load(lahar.Graph.from_networkx(dag)).run({"x": X}), {"y": -2 * X @ W})
    assert_close(load(lahar.Graph.from_networkx(graph.dag)).run({"x": X}), {"y": np.maximum(X @ W, 0)})


def test_select_gives_inner_values_from_only_the_inputs_they_need(load):
    graph = graph_of(lambda b, x, z: b.Neg(x, name="inner") + z, x=("n", 4), z=("n", 4)).select(["inner"])
    assert graph.inputs.keys() == {"x"}
    assert graph.outputs == {"inner": (np.float32, ("n", 4))}
    assert_close(load(graph).run({"x": X}), {"inner": -X})
    with pytest.raises(lahar.GraphError, match="no value 'outer'"):
        graph.select(["outer"])


def test_python_arithmetic_works_from_either_side(load):
    def formula(x):
        return (2 - x) / (1 + abs(x)) ** 2 @ W.astype(float) + np.arange(3.0) * (W.T[:, :1] * -1).T[0] * (
            3 / (x * x + 1) @ W
        )

    assert_close(load(graph_of(lambda b, x: formula(x), x=("n", 4))).run({"x": X})["y"], formula(X).astype("f4"))


def test_inputs_may_be_named_and_results_may_be_several(load):
    def layers(b, x):
        left, right = b.Split(b.Clip(x, max=0), [1, 3], axis=1)
        return {"left": b.Cast(left < 0, to=np.int32), "right": b.ReduceSum(right, axes=[1], keepdims=0)}

    expected = {"left": (X[:, :1] < 0).astype("i4"), "right": np.minimum(X, 0)[:, 1:].sum(1)}
    assert_close(load(graph_of(layers, x=("n", 4))).run({"x": X}), expected)


def test_a_graph_can_be_called_twice(load, graph):
    both = graph_of(lambda b, x: b.call(graph, {"x": x})["y"] - b.call(graph, {"x": -x})["y"], x=("n", 4))
    assert_close(load(both).run({"x": X}), {"y": X @ W})
    assert all(array is graph.constants["w"] for array in both.constants.values())


def test_a_graph_pickles_and_does_not_change_with_the_callers_arrays(load):
    weights = W.copy()
    graph = graph_of(lambda b, x: x @ weights, x=("n", 4))
    weights[:] = 0
    assert graph.dag
    assert_close(load(pickle.loads(pickle.dumps(graph))).run({"x": X}), {"y": X @ W})


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda b, x: b.MatMul(x, W.T, name="dense"), lahar.GraphError, "'dense'.*cannot be multiplied"),
        (lambda b, x: x + np.ones(5), lahar.GraphError, "'Add_.*do not broadcast"),
        (lambda b, x: b.Reshape(x, [0, 2, 2]) @ W, lahar.GraphError, "'MatMul_.*cannot be multiplied"),
        (lambda b, x: b.Softmax(x, axis=2), lahar.GraphError, "axis 2 does not exist"),
        (lambda b, x: b.Softmax(x, axes=1), lahar.UnsupportedError, "'Softmax_.*attribute 'axes'"),
        (lambda b, x: b.Relu(x, x), lahar.GraphError, "'Relu_"),
        (lambda b, x: b.Concat(x, x), lahar.GraphError, "'Concat_.*axis"),
        (lambda b, x: x + b.Cast(x, to="int32"), lahar.GraphError, "float32 and int32"),
        (lambda b, x: b.Rellu(x), lahar.UnsupportedError, "Rellu"),
        (lambda b, x: b.Relu(x, name="x"), lahar.GraphError, "'x' is empty, taken"),
        (lambda b, x: x + lahar.GraphBuilder().input("z", "f4", ()), lahar.GraphError, "another builder"),
        (lambda b, x: b.input("z", "complex64", ()), lahar.GraphError, "'z'.*complex64"),
        (
            lambda b, x: b.call(graph_of(lambda b, x: -x, x=(2, 3)), {"x": x}),
            lahar.GraphError,
            r"must be float32 \(2, 3",
        ),
        (lambda b, x: x if x > 0 else -x, lahar.GraphError, "Where"),
        (lambda b, x: x @ W.T, lahar.GraphError, r"\(batch, 4\) cannot be multiplied"),
        (lambda b, x: b.Concat(x, x, axis=0) @ W.T, lahar.GraphError, r"\(2\*batch, 4\) cannot"),
        (lambda b, x: b.input("z", "f4", (None, 3)) @ W, lahar.GraphError, r"\(z.shape\[0\], 3\) cannot"),
        (lambda b, x: x + np.ones((2, 3, 5)), lahar.GraphError, r"\(batch, 4\) and \(2, 3, 5\) do not broadcast"),
        (lambda b, x: b.Where(x > 0, np.ones((3, 1)), np.ones((2, 5))), lahar.GraphError, "do not broadcast"),
        (lambda b, x: b.Expand(x, [3, 5]), lahar.GraphError, "not broadcast"),
        (lambda b, x: b.Concat(b.Unsqueeze(x, [2]), np.ones((3, 5, 1)), axis=2), lahar.GraphError, "do not join"),
        (lambda b, x: b.Reshape(x, [x.shape[0], 2, 2]), lahar.GraphError, "'batch' is not a number.*-1 or 0.*Shape"),
        (lambda b, x: b.Reshape(x, [None, 2, 2]), lahar.GraphError, "None is not a number.*-1 or 0"),
        (lambda b, x: b.Concat([x, x], axis=0), lahar.GraphError, r"b.Concat\(\*values"),
        (lambda b, x: b.TopK(x, [2])[1], lahar.GraphError, "Slice or Gather.*outputs=2"),
        (lambda b, x: b.relu(x), AttributeError, "Did you mean Relu"),
        (lambda b, x: b.reduce_mean(x), AttributeError, "Did you mean ReduceMean"),
        (lambda b, x: b.Matmul(x, W), lahar.UnsupportedError, "Did you mean MatMul"),
        (lambda b, x: b.ReduceMean(x, axis=1), lahar.UnsupportedError, "ReduceMean takes x, axes, keepdims"),
    ],
)
def test_a_mistake_is_reported_at_its_call_and_the_builder_goes_on(mistake, error, words):
    b = lahar.GraphBuilder()
    x = b.input("x", "float32", ("batch", 4))
    with pytest.raises(error, match=words):
        mistake(b, x)
    assert set(b.build({"y": x @ W}).outputs) == {"y"}


@pytest.mark.no_device
def test_a_loaded_graph_that_is_wrong_for_every_size_is_refused_with_no_size_made_up():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[n, 4] x, float[3, 5] z) => (float[] y) { y = Add(x, z) }""")
    with pytest.raises(lahar.GraphError, match=r"\(x.shape\[0\], 4\) and \(3, 5\)"):
        lahar.Runner(lahar.load(model), "host")


def test_what_suits_some_feeds_is_no_mistake(load):
    graph = graph_of(lambda b, x: b.Reshape(x + X, [5, 4]) @ W, x=("n", 4))
    assert_close(load(graph).run({"x": X}), {"y": 2 * X @ W})


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda dag: dag.add_node("h", inputs=["y", "w"]), "cycle: .*'h'"),
        (lambda dag: dag.add_edge("x", "y"), "'y' .* needs `inputs`"),
        (lambda dag: dag.add_node("h", inputs=["x", "v"]), "'v' is needed by layer 'h'"),
        (lambda dag: dag.add_node("loose"), "'loose' needs an `op`"),
        (lambda dag: dag.add_node("w", attributes={}), "'w' .* needs the attribute 'value'"),
        (lambda dag: dag.add_node("w", attributes={"value": W.T}), "'h' .* cannot be multiplied"),
    ],
)
def test_a_wrong_drawing_names_the_layer(edit, words):
    edit(dag := drawn())
    with pytest.raises(lahar.GraphError, match=words):
        lahar.Graph.from_networkx(dag, ["y"])


def test_equality_builds_a_layer_and_numbers_take_a_type_that_is_not_known_yet(load):
    def layers(b, x):
        return {"same": b.Where(x == 0, x + 7, x), "other": x != 0, "tenths": b.Cast(b.NonZero(x), to="f8") * 0.1}

    expected = {"same": np.float32([7, 7, 7, 2]), "other": np.arange(4) == 3, "tenths": np.array([[3 * 0.1]])}
    assert_close(load(graph_of(layers, x=("n",))).run({"x": [0, 0, 0, 2]}), expected, 0)


def test_a_copy_may_be_rewired_by_its_edges_alone(load, graph):
    dag = graph.dag.copy()
    dag.add_node("minus", op="Neg")
    dag.add_edges_from([("h", "minus"), ("minus", "y")])
    with pytest.raises(lahar.GraphError, match=r"'y' .* set its `inputs`"):
        lahar.Graph.from_networkx(dag)
    dag.remove_edge("h", "y")
    assert_close(load(lahar.Graph.from_networkx(dag)).run({"x": X}), {"y": np.maximum(-X @ W, 0)})


def test_a_constant_takes_its_value_under_any_of_onnxs_names():
    b = lahar.GraphBuilder()
    made = [b.Constant(value_float=1), b.Constant(value_ints=[1, 2]), b.Constant(value=np.int8(3))]
    assert [(x.dtype, x.shape) for x in made] == [("float32", ()), ("int64", (2,)), ("int8", ())]
    with pytest.raises(lahar.GraphError, match="takes one of"):
        b.Constant(value_string="text")


@pytest.mark.no_device
def test_a_constant_that_is_a_read_only_view_does_not_follow_its_array():
    array, b = np.float32([0, 1, 2]), lahar.GraphBuilder()
    graph = b.build({"y": b.constant(np.lib.stride_tricks.sliding_window_view(array, 2))})
    array[:] = 100
    assert [x.tolist() for x in graph.constants.values()] == [[[0, 1], [1, 2]]]


@only_on("host")
def test_zero_points_may_be_python_numbers(load):
    x, w = np.uint8([[0, 255, 7]]), np.uint8([[1, 2], [200, 0], [9, 9]])
    got = computed(load, lambda b, x: b.MatMulInteger(x, w, 3, 2), x=x)
    assert_close(got, (x.astype("i4") - 3) @ (w.astype("i4") - 2))


def test_filters_and_regions_may_be_fed_with_free_sizes(load):
    def layers(b, x, w, roi):
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
        return {"sums": b.Conv(x, w), "crop": b.Resize(x, roi, None, [1, 1, 2, 2], **crop)}

    x, roi = normal(1, 1, 5, 5), np.float32([0] * 4 + [1] * 4)
    runner = load(graph_of(layers, x=x.shape, w=(None,) * 4, roi=(None,)))
    got = runner.run({"x": x, "w": np.ones_like(x), "roi": roi})
    assert_close(got, {"sums": x.sum(keepdims=True), "crop": x[..., ::4, ::4]})
