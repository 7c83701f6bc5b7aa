import io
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
from tests.answers import assert_close, normal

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
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name, revision: snapshot.parent / name)
    assert_works("hf://owner/repo/onnx/model.onnx")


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
