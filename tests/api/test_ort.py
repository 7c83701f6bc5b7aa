import gc
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

import lahar
import lahar.ort
from benchmarks.drafting import Draft
from tests.answers import assert_close, normal, printed_by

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
