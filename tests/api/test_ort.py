import gc
import json
import logging
import queue
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

import lahar
import lahar.ort
from benchmarks.drafting import Draft
from tests.answers import assert_close, from_hub, normal, printed_by

pytestmark = pytest.mark.no_device

FEEDS = {"x": normal(2, 5, 3), "k": np.int64([4, -7])}


@pytest.fixture
def path(tmp_path):
    d = Draft()
    x, k = d.input("x", "float32", ("n", None, 3)), d.input("k", "int64", (2,))
    model = d.model(y=(d.Softmax(x), "float32", ("n", None, 3)), undeclared=d.Cast(k, to=onnx.TensorProto.DOUBLE))
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.test", "A model.", 7
    model.graph.doc_string = "A graph."
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def attributes(thing):
    return {name: value for name in dir(thing) if name[0] != "_" and not callable(value := getattr(thing, name))}


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()], ids=["str", "path", "bytes"])
def test_a_session_answers_as_onnxruntimes_does(path, form):
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    ours, theirs = (x.InferenceSession(form(path), x.SessionOptions(), providers) for x in (lahar.ort, onnxruntime))
    for names in (None, [], ["undeclared", "y"], ["y"]):
        for got, expected in zip(ours.run(names, FEEDS), theirs.run(names, FEEDS), strict=True):
            assert_close(got, expected)
    assert list(map(attributes, ours.get_inputs())) == list(map(attributes, theirs.get_inputs()))
    assert list(map(attributes, ours.get_outputs())) == list(map(attributes, theirs.get_outputs()))
    assert attributes(ours.get_modelmeta()) == attributes(theirs.get_modelmeta())
    assert ours.get_providers() == theirs.get_providers() == lahar.ort.get_available_providers()


@pytest.mark.parametrize("outputs", ["float[] y, float[] y, float[] z", "float[n, ?] y, float[?, ?] z, float[] x"])
def test_outputs_keep_their_positions_and_have_inferred_shapes(outputs):
    text = (
        f'<ir_version: 10, opset_import: ["": 18]> g (float[n, 3] x) => ({outputs}) {{ y = Neg(x) z = Transpose(x) }}'
    )
    data = onnx.parser.parse_model(text).SerializeToString()
    ours, theirs = lahar.ort.InferenceSession(data), onnxruntime.InferenceSession(data)
    assert list(map(attributes, ours.get_outputs())) == list(map(attributes, theirs.get_outputs()))
    results = ours.run(None, feeds := {"x": normal(2, 3)})
    assert [x.tolist() for x in results] == [x.tolist() for x in theirs.run(None, feeds)]
    assert not np.shares_memory(results[0], results[1])


def test_a_session_takes_an_address_on_the_hub(path, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file, **where: asked.append((file, where)) or path)
    assert lahar.ort.InferenceSession("hf://models/owner/repo@refs/pr/1/m.onnx").get_modelmeta().version == 7
    assert asked == [(("owner/repo", "m.onnx"), {"repo_type": "model", "revision": "refs/pr/1"})]


def test_a_lahar_file_is_a_model_too(path):
    lahar.save(lahar.load(path), path)
    assert lahar.ort.InferenceSession(path).get_modelmeta().custom_metadata_map == {"labels": "a\nb"}


def test_the_options_are_onnxruntimes():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        theirs = getattr(onnxruntime, name).__members__
        assert getattr(lahar.ort, name).__members__ == {key: int(member) for key, member in theirs.items()}
    ours, theirs = (attributes(module.SessionOptions()) for module in (lahar.ort, onnxruntime))
    assert ours == {name: getattr(value, "value", value) for name, value in theirs.items()}
    (options := lahar.ort.SessionOptions()).add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 2


def test_the_severity_is_that_of_lahars_logger(caplog):
    with caplog.at_level(logging.INFO, "lahar"):
        lahar.ort.set_default_logger_severity(3)
        assert logging.getLogger("lahar").level == logging.ERROR


def test_what_cannot_be_honoured_is_said(path):
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        session = lahar.ort.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.warns(UserWarning, match="profile"):
        lahar.ort.InferenceSession(path, lahar.ort.SessionOptions(enable_profiling=True))
    with pytest.raises(lahar.InputError, match="no output 'z'"):
        session.run(["z"], FEEDS)
    with pytest.raises(lahar.InputError, match="input 'k' is missing"):
        session.run(None, {"x": FEEDS["x"]})
    with pytest.raises(lahar.InputError, match="a provider is a name"):
        lahar.ort.InferenceSession(path, providers=[3])
    with pytest.raises(lahar.InputError, match="a path or bytes"):
        lahar.ort.InferenceSession(None)


def test_sessions_share_an_engine_and_are_freed_without_being_closed(path):
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lahar.ort.InferenceSession, [path] * 4))
        answers = list(pool.map(lambda session: session.run(["undeclared"], FEEDS)[0].tolist(), sessions))
    assert answers == [[4, -7]] * 4
    (thread,) = {session._runner._thread._thread for session in sessions}
    sessions.clear()
    thread.join(60)
    assert not thread.is_alive()


def test_importing_lahar_imports_no_adapters_library():
    script = "import sys, lahar, lahar._cli; print(*{name.split('.')[0] for name in sys.modules})"
    assert not {"onnx", "ray", "starlette", "hypercorn", "prometheus_client"} & set(printed_by(script).split())


@pytest.mark.slow
def test_rapidocr_reads_a_page_as_it_does_through_onnxruntime(tmp_path):
    lines = ["Mud flows down the valley", "Invoice 2048 is overdue", "Quartz and basalt"]
    page = Image.new("RGB", (416, 160), "white")
    ImageDraw.Draw(page).text((16, 12), "\n".join(lines), "black", ImageFont.load_default(28), spacing=18)
    page.save(tmp_path / "page.png")
    script = """
        import json, sys
        if sys.argv[2] == "lahar.ort":
            import lahar.ort
            lahar.ort.install()
        from rapidocr_onnxruntime import RapidOCR
        found, _ = (ocr := RapidOCR(det_limit_side_len=160))(sys.argv[1])
        assert type(ocr.text_rec.session.session).__module__.startswith(sys.argv[2])
        print(json.dumps([text for _, text, _ in found]))
    """
    ours, theirs = (json.loads(printed_by(script, tmp_path / "page.png", x)) for x in ("lahar.ort", "onnxruntime"))
    assert ours == theirs
    assert [text.replace(" ", "") for text in ours] == [line.replace(" ", "") for line in lines]


WEIGHTED = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, 2] x, float[2] w) => (float[n, 2] y, float[n, 2] z) <float[2] w = {2, 3}> { y = Mul(x, w) z = Neg(x) }"""
X = np.float32([[1, 2], [3, 4]])
both = pytest.mark.parametrize("ort", [lahar.ort, onnxruntime], ids=["lahar", "onnxruntime"])


def weighted(ort, options=None):
    model = onnx.parser.parse_model(WEIGHTED)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return ort.InferenceSession(model.SerializeToString(), options)


@both
def test_an_initializer_that_is_an_input_too_may_be_fed_or_replaced(ort):
    session = weighted(ort)
    assert [(x.name, x.type, x.shape) for x in session.get_overridable_initializers()] == [("w", "tensor(float)", [2])]
    for more, factors in [({}, [2, 3]), ({"w": np.float32([5, 7])}, [5, 7]), ({}, [2, 3])]:
        assert session.run(["y"], {"x": X} | more)[0].tolist() == (X * factors).tolist()
    (options := ort.SessionOptions()).add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(X[1]))
    assert weighted(ort, options).run(["y"], {"x": X})[0].tolist() == (X * value.numpy()).tolist()


@both
@pytest.mark.parametrize(("kind", "key"), [("name", "n"), ("denotation", "data_batch")])
def test_a_free_dimension_can_be_fixed(ort, kind, key):
    getattr(options := ort.SessionOptions(), f"add_free_dimension_override_by_{kind}")(key, 2)
    session = weighted(ort, options)
    assert (session.get_inputs()[0].shape, session.run(["z"], {"x": X})[0].shape) == ([2, 2], (2, 2))
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:1]})


@both
def test_bindings_and_values_share_the_callers_memory(ort):
    session, x, z = weighted(ort), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
    binding.bind_output("y")
    x += 1
    session.run_with_iobinding(binding)
    assert [a.tolist() for a in (z, *binding.copy_outputs_to_cpu())] == [a.tolist() for a in (-x, -x, x * [2, 3])]
    y = binding.get_outputs()[1]
    said = y.shape(), y.data_type(), y.element_type(), y.device_name(), y.is_tensor(), y.tensor_size_in_bytes()
    assert said == ([2, 2], "tensor(float)", 1, "cpu", True, 16)
    assert session.run_with_ort_values(["z"], {"x": y})[0].numpy().tolist() == (-x * [2, 3]).tolist()
    (value := ort.OrtValue.ortvalue_from_numpy(x)).update_inplace(X)
    assert (x.tolist(), value.data_ptr()) == (X.tolist(), x.ctypes.data)


def test_a_value_on_any_other_device_is_a_device_tensor():
    session, value = weighted(lahar.ort), lahar.ort.OrtValue.ortvalue_from_numpy(X, "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert [tensor.shape for tensor in session._runner.memory().tensors] == [(2, 2)]
    with pytest.raises(lahar.UnsupportedError, match="no address"):
        value.data_ptr()
    with pytest.raises(lahar.UnsupportedError, match="by its address"):
        binding.bind_input("x", "cuda", 0, np.float32, (2, 2), 4096)
    del session, binding
    gc.collect()
    assert (value.numpy().tolist(), value.device_name()) == ((X * [8, 27]).tolist(), "cuda")


@both
def test_terminate_ends_a_run_and_later_ones_until_it_is_cleared(ort):
    endless = """<ir_version: 10, opset_import: ["": 18]> g (int64 n, float x) => (float y) {
        y = Loop(n, "", x) <body = step (int64 i, bool go, float a) => (bool on, float b) {
            on = Identity(go) b = Sin(a) }> }"""
    session = ort.InferenceSession(onnx.parser.parse_model(endless).SerializeToString())
    options, feeds = ort.RunOptions(), {"n": np.array(1 << 60), "x": np.array(0, "f4")}
    threading.Timer(0.3, setattr, [options, "terminate", True]).start()
    for _ in range(2):
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
            session.run(None, feeds, options)
    options.terminate = False
    assert session.run(None, feeds | {"n": np.array(2)}, options) == [0]


@both
def test_run_async_calls_back_with_the_outputs_or_an_error(ort):
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    session, answers = weighted(ort, options), queue.Queue()
    for x in (X, X[:, :1].copy()):
        session.run_async(["z"], {"x": x}, lambda *given: answers.put(given), "mine")
        outputs, data, problem = answers.get(timeout=60)
        assert ([y.tolist() for y in outputs], data, bool(problem)) == ([(-X).tolist()] * (x is X), "mine", x is not X)


@both
def test_errors_have_onnxruntimes_classes(ort, tmp_path):
    errors = ort.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    (tmp_path / "m.onnx").write_bytes(b"\x0f" * 9)
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(tmp_path / "m.onnx")


def test_a_provider_takes_lahars_device(path):
    session = lahar.ort.InferenceSession(
        path, providers=["CPUExecutionProvider"], provider_options=[{"lahar_device": "host"}]
    )
    assert (session._runner.device, session._model_path) == ("host", str(path))
    assert session.get_provider_options() == {"CPUExecutionProvider": {"lahar_device": "host"}}


def through_both(script, *arguments):
    """What a script prints as JSON with Lahar in onnxruntime's place, and with onnxruntime."""
    start = "import json, sys\nif sys.argv.pop() == 'lahar':\n    import lahar.ort; lahar.ort.install()\n"
    return [json.loads(printed_by(start + textwrap.dedent(script), *arguments, name)) for name in ("lahar", "theirs")]


def test_libraries_find_an_installed_package():
    script = """
        import importlib.metadata, importlib.util, onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        assert importlib.util.find_spec("onnxruntime") and InferenceSession is onnxruntime.InferenceSession
        print(json.dumps([importlib.metadata.version("onnxruntime"), onnxruntime.__version__, onnxruntime.__name__]))
    """
    ours, theirs = through_both(script)
    assert (ours, theirs[2]) == ([lahar.ort.__version__] * 2 + ["lahar.ort"], "onnxruntime")


def test_magika_tells_files_apart_as_it_does_through_onnxruntime():
    script = """
        from magika import Magika
        found = Magika().identify_paths(sys.argv[1:])
        print(json.dumps([[x.output.label for x in found], [x.score for x in found]]))
    """
    ours, theirs = through_both(script, "README.md", "docs/profile.png", "api/_runner.py")
    assert ours[0] == theirs[0] == ["markdown", "png", "python"]
    assert_close(np.array(ours[1]), np.array(theirs[1]), 1e-4)


def test_fastembed_embeds_as_it_does_through_onnxruntime():
    files = ["onnx/model.onnx", "config.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"]
    *_, last = (Path(from_hub("Xenova/all-MiniLM-L6-v2", file)) for file in files)
    script = """
        sys.path.insert(0, f"{sys.prefix}/fastembed")  # Where ./dev puts it.
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        name = "Xenova/all-MiniLM-L6-v2"
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
        model = TextEmbedding(name, specific_model_path=sys.argv[1])
        print(json.dumps([x.tolist() for x in model.embed(["Mud flows down the valley.", "How do I pay?"])]))
    """
    ours, theirs = through_both(script, last.parent)
    assert np.shape(ours) == (2, 384)
    assert_close(np.array(ours), np.array(theirs), 1e-4)


@pytest.mark.no_device
def test_an_output_that_could_not_be_written_is_refused_and_values_speak_dlpack():
    session, fixed = weighted(lahar.ort), np.broadcast_to(np.float32(0), X.shape)
    (binding := session.io_binding()).bind_cpu_input("x", X)
    with pytest.raises(lahar.InputError, match="must be bound to an OrtValue"):
        binding.bind_ortvalue_output("y", X.copy())
    binding.bind_ortvalue_output("y", lahar.ort.OrtValue.ortvalue_from_numpy(fixed))
    with pytest.raises(lahar.InputError, match="read-only"):
        session.run_with_iobinding(binding)
    assert np.from_dlpack(lahar.ort.OrtValue.ortvalue_from_numpy(X, "cuda")).tolist() == X.tolist()
