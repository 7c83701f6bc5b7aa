import io
import mmap
import pickle
import time
import zipfile

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.formats import onnx_opsets
from tests.answers import assert_close, normal, printed_by

pytestmark = pytest.mark.no_device

W, X = normal(4, 300), normal(2, 4)


def sample(shape=("batch", 4)):
    d = Draft()
    return d.model(y=d.Relu(d.MatMul(d.input("x", "float32", shape), W)))


def assert_works(source):
    with lahar.Runner(lahar.load(source), "host") as runner:
        assert_close(runner.run({"x": X}), {"y": np.maximum(X @ W, 0)})


def with_external_data(folder, location="weights.bin"):
    model = sample()
    (folder / "weights.bin").write_bytes(bytes(12) + W.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, 12, W.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_any_path_and_any_extension_will_do(tmp_path):
    for name in ("modèle 模型.lahar", "model", "model.json"):
        (tmp_path / name).write_bytes(sample().SerializeToString())
        assert_works(tmp_path / name)
        assert_works(str(tmp_path / name))
    assert_works(sample().SerializeToString())


@pytest.mark.parametrize("shape", [None, (None, 4), (-1, 4), ("", "a b"), (2, 4)])
def test_dimensions_may_be_unknown_or_missing(shape):
    assert_works(sample(shape))


def test_initializers_may_be_listed_as_inputs():
    model = sample()
    model.graph.input.append(helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, W.shape))
    assert_works(model)


@pytest.mark.parametrize("name", ["", "same", "x"])
def test_nodes_may_be_unsorted_and_share_a_name(name):
    model = sample()
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = name
    assert_works(model)


@pytest.mark.parametrize("indices", [np.arange(W.size), np.argwhere(W == W)])
def test_an_initializer_may_be_sparse(indices):
    model = sample()
    model.graph.initializer.pop()
    values = numpy_helper.from_array(W.ravel(), "w0")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), W.shape))
    assert_works(model)


def with_functions(depth, calls):
    model = sample()
    model.opset_import.append(helper.make_opsetid("mine", 1))
    model.graph.node[1].op_type, model.graph.node[1].domain = f"F{depth}", "mine"
    for level in range(depth + 1):
        op, domain = (f"F{level - 1}", "mine") if level else ("Relu", "")
        nodes = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)]
        model.functions.append(
            helper.make_function("mine", f"F{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import)
        )
    return model


def test_local_functions_are_inlined_unless_they_explode():
    assert_works(with_functions(2, 2))
    with pytest.raises(lahar.FormatError, match="expand to more than"):
        lahar.load(with_functions(25, 2))


def test_external_data_loads_from_beside_the_model(tmp_path):
    assert_works(with_external_data(tmp_path))
    with pytest.raises(lahar.FormatError, match="load the model by its path"):
        lahar.load((tmp_path / "model.onnx").read_bytes())
    (tmp_path / "weights.bin").write_bytes(W.tobytes())
    with pytest.raises(lahar.FormatError, match="too short"):
        lahar.load(tmp_path / "model.onnx")


def test_external_data_may_not_lie_outside_the_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    with_external_data(tmp_path)
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    for location in ("../weights.bin", "..\\weights.bin", str(tmp_path / "weights.bin"), "C:w.bin", "link.bin"):
        with pytest.raises(lahar.FormatError, match="outside the model's folder"):
            lahar.load(with_external_data(inner, location))


def test_external_data_loads_through_the_hub_and_the_links_of_its_cache(tmp_path, monkeypatch):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot/onnx").mkdir(parents=True)
    with_external_data(blobs)
    for number, name in enumerate(("model.onnx", "weights.bin")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    assert_works(snapshot / "model.onnx")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name, **_: snapshot.parent / name)
    assert_works("hf://owner/repo/onnx/model.onnx")


@pytest.mark.parametrize("shared", [["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]])
def test_external_data_loads_from_the_hubs_shared_blob_store(tmp_path, shared):
    (blobs := tmp_path / "models--owner--repo/blobs").mkdir(parents=True)
    (snapshot := tmp_path / "models--owner--repo/snapshots/commit/onnx").mkdir(parents=True)
    with_external_data(blobs)
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    for name in shared:
        (store := tmp_path / "blobs" / name[:2]).mkdir(parents=True)
        (blobs / name).symlink_to((blobs / name).rename(store / name))
    assert_works(snapshot / "model.onnx")

    (blobs / "weights.bin").resolve().rename(tmp_path / "private")
    (blobs / "weights.bin").unlink(missing_ok=True)
    (blobs / "weights.bin").symlink_to(tmp_path / "private")
    with pytest.raises(lahar.FormatError, match="outside the model's folder"):
        lahar.load(snapshot / "model.onnx")


def test_an_address_on_the_hub_may_name_a_kind_and_a_revision(tmp_path, monkeypatch):
    def download(*names, repo_type, revision):
        asked.append((*names, repo_type, revision))
        return tmp_path / "model.onnx"

    asked = []
    onnx.save(sample(), tmp_path / "model.onnx")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_works("hf://datasets/owner/repo@refs/pr/1/onnx/model@2.onnx")
    assert asked == [("owner/repo", "onnx/model@2.onnx", "dataset", "refs/pr/1")]
    for address in ("owner/repo", "owner/repo@refs/pr/1", "repo@main/model.onnx", "buckets/owner/bucket/model.onnx"):
        with pytest.raises(lahar.FormatError, match="cannot load 'hf://"):
            lahar.load(f"hf://{address}")
    assert len(asked) == 1


def saved_with_weights(folder, count, one_file):
    d = Draft()
    x = d.input("x", "float32", (1 << 14,))
    for number in range(count):
        x = d.Add(x, np.full(1 << 14, number, "f4"))
    onnx.save(d.model(y=x), folder / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=one_file)
    return folder / "model.onnx"


def test_external_weights_are_views_of_one_read_only_mapping(tmp_path):
    weights = list(lahar.load(saved_with_weights(tmp_path, 3, one_file=True)).constants.data.values())
    assert [set(array.tolist()) for array in weights] == [{0}, {1}, {2}]
    (mapping,) = {array.base.base.obj for array in weights}
    assert isinstance(mapping, mmap.mmap)
    assert memoryview(mapping).readonly


def test_a_file_for_each_weight_does_not_use_up_the_file_descriptors(tmp_path):
    script = """
        import resource, sys, lahar
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(sum(int(array[-1]) for array in lahar.load(sys.argv[1]).constants.values()))
    """
    assert printed_by(script, saved_with_weights(tmp_path, 300, one_file=False)) == str(sum(range(300)))


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("encoding", ["json", "textproto", "onnxtxt"])
def test_onnxs_text_formats_are_told_by_their_suffix(tmp_path, encoding):
    onnx.save(sample(), path := tmp_path / f"model.{encoding}")
    assert_works(path)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes())
    assert_works(path)
    with pytest.raises(lahar.FormatError, match=f"as text must be in a file that is named.*{encoding}"):
        lahar.load(path.read_bytes())
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(lahar.FormatError, match="it is text, but not an ONNX model"):
        lahar.load(path)


def test_bytes_that_are_not_utf_8_are_escaped_and_keep_names_apart(tmp_path):
    model = sample(("cafY", 4))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "cafY"
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = model.doc_string = "cafZ"
    helper.set_model_props(model, {"cafY": "un cafZ"})
    graph = lahar.load(data := model.SerializeToString().replace(b"cafY", b"caf\xe8").replace(b"cafZ", b"caf\xe9"))
    assert (graph.metadata, graph.inputs["x"].shape) == ({r"caf\xe8": r"un caf\xe9"}, (r"caf\xe8", 4))
    assert_works(data)
    lahar.save(graph, tmp_path / "model.lahar")
    assert_works(tmp_path / "model.lahar")


def test_a_newer_opset_runs_only_the_operators_that_onnx_shows_to_be_unchanged(monkeypatch):
    model = sample()
    model.opset_import[0].version = 21
    model.graph.node[1].output[0] = model.graph.node.pop().output[0]  # Identity changes with every new type.
    monkeypatch.setattr(onnx_opsets, "NEWEST_OPSET", 14)  # MatMul last changed in 13, and Relu in 14.
    assert_works(model)
    assert lahar.load(model).dag.nodes["Relu_1"]["opset"] == 14
    monkeypatch.setattr(onnx_opsets, "NEWEST_OPSET", 13)
    with pytest.raises(lahar.UnsupportedError, match="Relu changed in opset 14"):
        lahar.load(model)
    lahar.load(model, operators={"Relu": lambda b, x: b.Max(x, 0)})


@pytest.mark.parametrize(("domain", "op", "opset"), [("", "Relu", 99), ("com.microsoft", "Gelu", 2)])
def test_an_opset_that_onnx_does_not_know_either_is_refused(domain, op, opset):
    node = f"{domain}.{op}".removeprefix(".")
    text = f'<ir_version: 10, opset_import: ["{domain}": {opset}]> g (float x) => (float y) {{ y = {node}(x) }}'
    with pytest.raises(lahar.UnsupportedError, match=f"opset {opset} .* cannot tell whether {op} has changed"):
        lahar.load(onnx.parser.parse_model(text))


def test_an_element_type_that_onnx_does_not_know_is_named():
    model = sample()
    model.graph.initializer[0].data_type = 99
    with pytest.raises(lahar.FormatError, match="element type 99, so it is damaged or newer than onnx"):
        lahar.load(model)


def test_a_layer_of_a_newer_opset_is_refused_wherever_it_comes_from():
    dag = lahar.load(sample()).dag.copy()
    dag.nodes["Relu_1"]["opset"] = 99
    with pytest.raises(lahar.UnsupportedError, match="Relu in opset 99"):
        lahar.Runner(lahar.Graph.from_networkx(dag), "host")


def test_every_truncation_is_refused():
    data = sample().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(lahar.FormatError):
            lahar.load(data[:length])


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return file.getvalue()


def absurd():
    model = sample()
    model.graph.initializer[0].dims[:] = [1 << 30, 1 << 20]
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html>", "HTML page"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({}, 2), "PyTorch checkpoint"),
        (b'\x02\0\0\0\0\0\0\0{"', "safetensors"),
        (b'{"architectures": ["BertModel"]}', "neither an ONNX nor"),
        (absurd(), "lacks the data for its shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named_quickly(tmp_path, contents, words):
    (tmp_path / "model.onnx").write_bytes(contents)
    start = time.process_time()
    with pytest.raises(lahar.FormatError, match=f"model.onnx.*{words}"):
        lahar.load(tmp_path / "model.onnx")
    assert time.process_time() - start < 1


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(lahar.FormatError, match=path.name):
            lahar.load(path)


def test_a_cycle_is_named():
    model = sample()
    model.graph.node[0].input[0] = "Relu_1"
    with pytest.raises(lahar.GraphError, match="cycle: 'MatMul_0' -> 'Relu_1' -> 'MatMul_0'"):
        lahar.load(model)


def test_all_unknown_operators_are_listed_at_once():
    d = Draft()
    model = d.model(y=d.Frob(d.Relu(d.Twiddle(d.Frob(d.input("x", "float32", (1,)))))))
    with pytest.raises(lahar.UnsupportedError, match=r"Frob \(layer 'Frob_0' and 1 more\), Twiddle \(layer"):
        lahar.Runner(lahar.load(model), "host")


CODES = {
    "BFLOAT16": (b"\x80\x3f\x20\xc0", [1, -2.5]),
    "FLOAT8E4M3FN": (b"\x38\xc2", [1, -2.5]),
    "FLOAT8E4M3FNUZ": (b"\x40\xca", [1, -2.5]),
    "FLOAT8E5M2": (b"\x3c\xc1", [1, -2.5]),
    "FLOAT8E5M2FNUZ": (b"\x40\xc5", [1, -2.5]),
    "FLOAT8E8M0": (b"\x7f\x81", [1, 4]),
    "FLOAT4E2M1": (b"\xd2", [1, -3]),
    "INT4": (b"\xd1", [1, -3]),
    "UINT4": (b"\xd1", [1, 13]),
    "INT2": (b"\x09", [1, -2]),
    "UINT2": (b"\x09", [1, 2]),
}
"""Two elements of each narrow type, as ONNX's specification lays them out."""


@pytest.mark.parametrize("field", ["raw_data", "int32_data", "a large raw_data"])
@pytest.mark.parametrize("name", CODES)
def test_narrow_initializers_have_the_right_values_with_any_onnx_that_is_allowed(name, field):
    if not hasattr(onnx.TensorProto, name):
        pytest.skip(f"onnx {onnx.__version__} has no {name}")
    (data, values), repeats = CODES[name], 5000 if "large" in field and "INT2" not in name else 1
    weight = onnx.TensorProto(name="w", dims=[2 * repeats], data_type=getattr(onnx.TensorProto, name))
    if field == "int32_data":
        weight.int32_data.extend(np.frombuffer(data, "<u2" if name == "BFLOAT16" else "u1").tolist())
    else:
        weight.raw_data = data * repeats
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g () => (float[] y) { y = Cast<to = 1>(w) }'
    )
    model.graph.initializer.append(weight)
    with lahar.Runner(lahar.load(model.SerializeToString()), "host") as runner:
        assert runner.run({})["y"].tolist() == values * repeats
