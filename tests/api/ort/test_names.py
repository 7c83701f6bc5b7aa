"""onnxruntime's public names are all there. Each works, or says why it cannot."""

import enum
import inspect

import numpy as np
import onnxruntime
import pytest

import lahar
import lahar.ort
from tests.api.ort.sessions import X, attributes, both, session_of, weighted

pytestmark = pytest.mark.no_device

CLASSES = "InferenceSession IOBinding SessionIOBinding OrtValue OrtDevice OrtEpDevice SessionOptions RunOptions"


def public(thing):
    return {name for name in dir(thing) if name[0] != "_" and not inspect.ismodule(getattr(thing, name))}


@pytest.mark.slow  # Any release of onnxruntime may add a name.
def test_no_name_of_onnxruntimes_is_absent():
    assert public(onnxruntime) - public(lahar.ort) <= {"import_capi_exception"}
    for name in CLASSES.split():
        ours = getattr(lahar.ort, name)
        assert public(getattr(onnxruntime, name)) - public(ours() if name == "OrtEpDevice" else ours) == set()
    native = vars(onnxruntime.capi._pybind_state)
    errors = {name for name, x in native.items() if inspect.isclass(x) and issubclass(x, Exception)}
    assert all(issubclass(getattr(lahar.ort.capi._pybind_state, name), lahar.LaharError) for name in errors)
    assert (public(onnxruntime) & native.keys()) - public(lahar.ort.capi._pybind_state) == set()


def test_enumerations_have_onnxruntimes_numbers():
    for name in lahar.ort.__all__:
        if isinstance(ours := getattr(lahar.ort, name), enum.EnumType):
            assert ours.__members__ == {key: int(x) for key, x in getattr(onnxruntime, name).__members__.items()}


@pytest.mark.parametrize(
    "call",
    [
        lambda: lahar.ort.LoraAdapter(),
        lambda: lahar.ort.ModelCompiler(lahar.ort.SessionOptions(), "m.onnx"),
        lambda: lahar.ort.SparseTensor.sparse_coo_from_numpy([1], X, X, None),
        lambda: lahar.ort.register_execution_provider_library("name", "library.so"),
        lambda: lahar.ort.RunOptions().add_active_adapter(None),
        lambda: lahar.ort.SessionOptions().set_provider_selection_policy_delegate(print),
        lambda: lahar.ort.OrtValue.ortvalue_from_numpy(X).as_sparse_tensor(),
    ],
)
def test_what_lahar_lacks_says_so(call):
    with pytest.raises(lahar.UnsupportedError, match=r"^Lahar"):
        call()


@both
def test_devices_describe_themselves(ort):
    native = ort.capi._pybind_state.OrtDevice
    devices = [ort.OrtDevice.make("cpu", 0), ort.OrtDevice.make("cuda", 1), ort.OrtDevice.make("npu", 2, 7)]
    devices.append(ort.OrtDevice(native(native.fpga(), native.default_memory(), 5, 3)))
    described = [(x.device_type(), x.device_id(), x.device_vendor_id(), x.device_mem_type()) for x in devices]
    assert described == [(0, 0, 0, 0), (1, 1, 0x10DE, 0), (3, 2, 7, 0), (2, 3, 5, 0)]
    (device,) = ort.get_ep_devices()
    assert (device.ep_name, device.device.type) == ("CPUExecutionProvider", ort.OrtHardwareDeviceType.CPU)
    options = ort.SessionOptions()
    assert not options.has_providers()
    options.add_provider(device.ep_name, {})
    assert options.has_providers() and weighted(ort, options)._providers == [device.ep_name]


@pytest.mark.parametrize("name", ["Cpu", "Cuda", "CudaPinned"])
def test_memory_is_described_as_onnxruntime_describes_it(name):
    ours, theirs = (
        attributes(ort.OrtMemoryInfo(name, ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT))
        for ort in (lahar.ort, onnxruntime)
    )
    assert ours == {key: getattr(value, "value", value) for key, value in theirs.items()}


def test_a_value_is_made_in_the_memory_that_is_named():
    ort, arena = lahar.ort, lahar.ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    kinds = [
        *weighted(ort).get_input_memory_infos(),
        ort.OrtMemoryInfo("Cuda", arena, 0, ort.OrtMemType.DEFAULT),
        ort.OrtMemoryInfo.create_v2("Any", ort.OrtMemoryInfoDeviceType.NPU, 1, 0, 0, 0, arena),
    ]
    values = [ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32, memory_info=x) for x in kinds]
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(X)] * 3, values)
    assert [(x.device_name(), x.numpy().tolist()) for x in values] == [(x, X.tolist()) for x in ("cpu", "cuda", "npu")]


@both
def test_the_native_classes_bind_and_run(ort):
    native, session, z = ort.capi._pybind_state, weighted(ort), np.zeros_like(X)
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    for bind in (
        lambda binding: binding.bind_input("x", X),
        lambda binding: binding.bind_input("x", cpu, np.float32, [2, 2], X.ctypes.data),
        lambda binding: binding.bind_ortvalue_input("x", native.OrtValue.ortvalue_from_numpy(X, cpu)),
        lambda binding: binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X)._get_c_value()),
    ):
        bind(binding := ort.SessionIOBinding(session._sess))
        binding.bind_output("y", ort.OrtDevice.make("cpu", 0)._get_c_device())
        binding.bind_output("z", cpu, np.float32, [2, 2], z.ctypes.data)
        session._sess.run_with_iobinding(binding, None)
        assert (binding.get_outputs()[0].numpy().tolist(), z.tolist()) == ((X * [2, 3]).tolist(), (-X).tolist())


def test_the_type_helper_reads_a_sessions_types():
    helper = lahar.ort.transformers.io_binding_helper.TypeHelper
    session = session_of(lahar.ort, "g (int64[2] x) => (double[2] y) { y = Cast<to = 11>(x) }")
    assert helper.get_io_numpy_type_map(session) == {"x": np.int64, "y": np.float64}
    assert [helper.get_input_type(session, "x"), helper.get_output_type(session, "y")] == [
        "tensor(int64)",
        "tensor(double)",
    ]
