import gc
import logging
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest

import lahar
import lahar.ort
from benchmarks.drafting import Draft
from tests.answers import assert_close, normal, printed_by
from tests.api.ort.sessions import X, attributes, both, weighted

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
    lahar.save(lahar.load(path), saved := path.with_suffix(".lahar"))
    assert lahar.ort.InferenceSession(saved).get_modelmeta().custom_metadata_map == {"labels": "a\nb"}


def test_the_options_are_onnxruntimes():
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


@both
def test_bad_calls_raise_the_builtin_errors_that_onnxruntimes_do(ort):
    session, empty, unfed = weighted(ort), weighted(ort).io_binding(), (other := weighted(ort)).io_binding()
    unfed.bind_output("y")
    calls = {
        ValueError: [
            lambda: session.run(None, {}),
            lambda: session.run(["y"], {"w": X[0]}),
            lambda: session.run_with_ort_values(None, {}),
            lambda: session.run_async(None, {}, print, None),
            lambda: weighted(ort).set_providers([3]),
            lambda: empty.bind_output("y", buffer_ptr=X.ctypes.data),
        ],
        TypeError: [
            lambda: ort.InferenceSession(None),
            lambda: weighted(ort, ["CPUExecutionProvider"]),
            lambda: session.run(None, {"x": X}, 5),
        ],
        RuntimeError: [
            lambda: other.run_with_iobinding(unfed),
            lambda: other.run_with_iobinding(other.io_binding()),
            lambda: unfed.get_outputs()[0].numpy(),
            lambda: unfed.get_outputs()[0].shape(),
            lambda: empty.bind_output("y", "cpu", 0, np.float32, [2, 2], 0),
            lambda: ort.SessionOptions().get_session_config_entry("absent"),
            lambda: ort.RunOptions().get_run_config_entry("absent"),
            lambda: ort.OrtValue.ortvalue_from_numpy(np.array(["text"])),
            lambda: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0]),
        ],
    }
    for kind, each in calls.items():
        for call in each:
            with pytest.raises(kind) as caught:
                call()
            assert isinstance(caught.value, lahar.InputError) == (ort is lahar.ort)
