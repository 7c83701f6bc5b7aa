"""A setting that could change an answer is honoured or refused."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import lahar
import lahar.ort
from tests.api.ort.sessions import X, both, session_of, weighted

pytestmark = pytest.mark.no_device

SCALING = "g (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
ONES = {"x": np.ones(2, np.float32)}
CPU = "CPUExecutionProvider"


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


def test_sizes_that_contradict_each_other_are_refused():
    (options := lahar.ort.SessionOptions()).add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    with pytest.raises(lahar.InputError, match="axis 0 of 'x' cannot be both 2 and"):
        weighted(lahar.ort, options)


def test_onnxruntimes_own_options_and_bindings_are_refused_and_its_values_are_read():
    session, theirs, value = weighted(lahar.ort), weighted(onnxruntime), onnxruntime.OrtValue.ortvalue_from_numpy(X[1])
    for call in (
        lambda: weighted(lahar.ort, onnxruntime.SessionOptions()),
        lambda: session.run(None, {"x": X}, onnxruntime.RunOptions()),
        lambda: session.run_async(None, {"x": X}, print, None, onnxruntime.RunOptions()),
        lambda: session.run_with_iobinding(session.io_binding(), onnxruntime.RunOptions()),
        lambda: session.run_with_iobinding(theirs.io_binding()),
        lambda: session.io_binding().bind_ortvalue_output("y", value),
    ):
        with pytest.raises(lahar.InputError, match=r"onnxruntime\.capi"):
            call()
    (options := lahar.ort.SessionOptions()).add_initializer("w", value)
    assert session_of(lahar.ort, SCALING, options).run(None, {"x": value})[0].tolist() == [9, 16]


@both
def test_an_initializer_is_replaced_inside_a_subgraph(ort):
    text = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = yes () => (float[2] a) <float[2] w = {2, 3}> { a = Mul(x, w) },
        else_branch = no () => (float[2] b) { b = Neg(x) }> }"""
    (options := ort.SessionOptions()).add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(X[1]))
    assert session_of(ort, text, options).run(None, ONES | {"c": np.array(True)})[0].tolist() == value.numpy().tolist()


def test_an_initializer_that_has_no_effect_is_reported():
    value, options = lahar.ort.OrtValue.ortvalue_from_numpy(X[1].copy()), lahar.ort.SessionOptions()
    options.add_initializer("w", value)
    options.add_initializer("v", value)
    with pytest.warns(UserWarning, match="no initializer 'v'"):
        session = session_of(lahar.ort, SCALING, options)
    with pytest.warns(UserWarning, match="keeps its own copy"):
        value.update_inplace(X[0])
    assert session.run(None, ONES)[0].tolist() == [3, 4]
    options.add_external_initializers(["u"], [value])
    with pytest.raises(lahar.InputError, match="no initializer 'u'"):
        session_of(lahar.ort, SCALING, options)


@pytest.fixture
def external(tmp_path):
    """The path of y = x * w + b, with w = [2, 3] and b = [10, 20] in files of their names."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { m = Mul(x, w) y = Add(m, b) }'
    )
    weights = {"w": [2, 3], "b": [10, 20]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    return tmp_path / "m.onnx"


@both
@pytest.mark.parametrize("form", ["value", "file"])
def test_external_data_may_be_supplied_in_place_of_its_file(ort, external, form):
    (external.parent / "w").unlink()
    options, value, data = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(X[1]), X[1].tobytes()
    if form == "value":
        options.add_external_initializers(["w"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["w", "b"], [data, np.float32([10, 20]).data], [8, 8])
    assert ort.InferenceSession(external, options).run(None, ONES)[0].tolist() == [13, 24]


@both
def test_a_model_given_as_bytes_finds_its_external_data_in_the_folder_that_is_named(ort, external):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(external.parent))
    assert ort.InferenceSession(external.read_bytes(), options).run(None, ONES)[0].tolist() == [12, 23]


@pytest.mark.parametrize(
    ("name", "length", "error", "words"),
    [("v", 8, lahar.InputError, "no external data in a file 'v'"), ("w", 4, lahar.FormatError, "'w' lacks the data")],
)
def test_a_supplied_file_that_does_not_fit_is_refused(external, name, length, error, words):
    (options := lahar.ort.SessionOptions()).add_external_initializers_from_files_in_memory([name], [bytes(8)], [length])
    with pytest.raises(error, match=words):
        lahar.ort.InferenceSession(external, options)


def test_a_lahar_file_takes_external_initializers_too(external):
    lahar.save(lahar.load(external), path := external.with_suffix(".lahar"))
    (options := lahar.ort.SessionOptions()).add_external_initializers(["w"], [lahar.ort.OrtValue(X[1])])
    assert lahar.ort.InferenceSession(path, options).run(None, ONES)[0].tolist() == [13, 24]


@pytest.mark.filterwarnings("ignore:Lahar has no CUDA")
@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [("CUDAExecutionProvider", {"lahar_device": "host", "device_id": 1}), CPU]},
        {"providers": [CPU, CPU], "provider_options": [{"lahar_device": "host"}, {}]},
        {"providers": [(CPU, {})], "provider_options": [{"lahar_device": "host"}]},
        {"provider_options": [{"lahar_device": "host"}]},
    ],
    ids=["another provider's", "a repeated provider", "beside a pair", "no provider"],
)
def test_lahars_options_count_wherever_they_are_given(external, arguments):
    assert lahar.ort.InferenceSession(external, **arguments)._runner.device == "host"


def test_a_provider_may_be_added_to_the_options(external):
    by_name, by_device = lahar.ort.SessionOptions(), lahar.ort.SessionOptions()
    by_name.add_provider(CPU, {"lahar_device": "host"})
    by_device.add_provider_for_devices(lahar.ort.get_ep_devices(), {"lahar_device": "host"})
    assert [lahar.ort.InferenceSession(external, x)._runner.device for x in (by_name, by_device)] == ["host"] * 2


@pytest.mark.parametrize("options", [{"device": "cpu"}, [{"precision": "FP32"}]])
def test_provider_options_that_are_not_lahars_are_ignored_as_onnxruntime_ignores_them(external, options):
    assert lahar.ort.InferenceSession(external, None, [CPU], options).run(None, ONES)[0].tolist() == [12, 23]


def test_misspelt_and_misplaced_settings_are_reported(external):
    for options in ([{"lahar_precission": "fp16"}], [{"LAHAR_DEVICE": "host"}]):
        with pytest.raises(lahar.InputError, match="there is no provider option"):
            lahar.ort.InferenceSession(external, None, [CPU], options)
    with pytest.raises(lahar.InputError, match="cannot be both 'fp16' and 'fp32'"):
        lahar.ort.InferenceSession(external, None, [CPU] * 2, [{"lahar_precision": x} for x in ("fp16", "fp32")])
    with pytest.warns(UserWarning, match="no option 'precision'"):
        lahar.ort.InferenceSession(external, precision="fp16")
    for add in (lahar.ort.SessionOptions().add_session_config_entry, lahar.ort.RunOptions().add_run_config_entry):
        with pytest.raises(lahar.InputError, match="as provider options"):
            add("lahar_precision", "fp16")
    with pytest.raises(AttributeError):
        lahar.ort.RunOptions().terminated = True


def test_config_entries_that_change_what_a_session_does_are_not_ignored(external):
    options = lahar.ort.SessionOptions()
    with pytest.raises(lahar.UnsupportedError, match="must be 'BNSH'"):
        options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.warns(UserWarning, match="denormals"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.warns(UserWarning, match="writes neither"):
        session = lahar.ort.InferenceSession(external, options)
    assert session.get_provider_options() == {CPU: {"lahar_device": "vulkan"}}


@both
def test_a_load_can_be_cancelled(ort):
    (options := ort.SessionOptions()).set_load_cancellation_flag(True)
    with pytest.raises(ort.capi._pybind_state.ModelLoadCanceled):
        weighted(ort, options)


def test_an_asynchronous_run_that_is_terminated_beforehand_never_starts(monkeypatch):
    session, options, answers = weighted(lahar.ort), lahar.ort.RunOptions(), queue.Queue()
    options.terminate = True
    monkeypatch.delattr(lahar.Runner, "submit")
    session.run_async(None, {"x": X}, lambda *given: answers.put(given), None, options)
    outputs, _, problem = answers.get(timeout=60)
    assert outputs == [] and "terminate" in problem
