"""OrtValue and IOBinding: what lies at an address, and for how long."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import lahar
import lahar.ort
from tests.api.ort.sessions import X, both, iota, session_of, weighted

pytestmark = pytest.mark.no_device

NEGATION = "g (float[a, b] x) => (float[a, b] y) { y = Neg(x) }"

VIEWS = {
    "transposed": lambda: iota(2, 3).T,
    "strided": lambda: iota(4, 6)[::2, 1::2],
    "reversed": lambda: iota(2, 3)[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(iota(3), (2, 3)),
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def bytes_of(value):
    return ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())


def negated_by_address(ort, value):
    binding = (session := session_of(ort, NEGATION)).io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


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
    gc.collect()  # The engine is shared with the sessions of earlier tests.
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


def test_an_output_that_could_not_be_written_is_refused_and_values_speak_dlpack():
    session, fixed = weighted(lahar.ort), np.frombuffer(bytes(16), np.float32).reshape(2, 2)
    (binding := session.io_binding()).bind_cpu_input("x", X)
    with pytest.raises(lahar.InputError, match="must be bound to an OrtValue"):
        binding.bind_ortvalue_output("y", X.copy())
    binding.bind_ortvalue_output("y", lahar.ort.OrtValue.ortvalue_from_numpy(fixed))
    with pytest.raises(lahar.InputError, match="read-only"):
        session.run_with_iobinding(binding)
    assert np.from_dlpack(lahar.ort.OrtValue.ortvalue_from_numpy(X, "cuda")).tolist() == X.tolist()


@both
@each_view
def test_the_address_of_any_array_holds_it_densely_and_does_not_move(ort, view):
    value = ort.OrtValue.ortvalue_from_numpy(x := view())
    address = value.data_ptr()
    assert negated_by_address(ort, value).tolist() == (-x).tolist()
    value.update_inplace(new := np.asfortranarray(x + 1))
    assert (value.data_ptr(), bytes_of(value), x.tolist()) == (address, new.tobytes(), view().tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda x: lahar.ort.OrtValue.ortvalue_from_numpy(x.astype(x.dtype.newbyteorder(), order="C")),
        lambda x: lahar.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint32), onnx.TensorProto.FLOAT),
        lahar.ort.OrtValue.from_dlpack,
        lambda x: lahar.ort.OrtValue.from_dlpack(x.__dlpack__()),
    ],
    ids=["other byte order", "with an ONNX type", "DLPack", "a capsule"],
)
def test_every_way_to_make_a_value_lays_it_out(make):
    assert negated_by_address(lahar.ort, make(iota(2, 3).T)).ravel().tolist() == [0, -3, -1, -4, -2, -5]


@pytest.mark.parametrize("device", ["host", "auto"])
def test_the_address_of_a_transposed_output_holds_it_densely(device):
    session = session_of(lahar.ort, "g (float[a, b] x) => (float[b, a] y) { y = Transpose(x) }")
    session.set_providers([("CPUExecutionProvider", {"lahar_device": device})])
    (binding := session.io_binding()).bind_cpu_input("x", x := iota(2, 3))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    for value in (*binding.get_outputs(), *session.run_with_ort_values(None, {"x": x})):
        assert bytes_of(value) == x.T.tobytes()


@both
@each_view
def test_an_output_may_be_bound_to_a_value_of_any_array(ort, view):
    binding, value = (session := session_of(ort, NEGATION)).io_binding(), ort.OrtValue.ortvalue_from_numpy(view())
    binding.bind_cpu_input("x", view())
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert bytes_of(value) == value.numpy().tobytes() == (-view()).tobytes()


@both
def test_an_output_keeps_its_value_and_address_until_it_is_bound_again(ort):
    binding, x = (session := session_of(ort, NEGATION)).io_binding(), iota(2, 3)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    (value,), (copy,) = binding.get_outputs(), binding.copy_outputs_to_cpu()
    address = value.data_ptr()
    x += 1
    session.run_with_iobinding(binding)
    assert (binding.get_outputs()[0].data_ptr(), bytes_of(value)) == (address, (-x).tobytes())
    binding.bind_output("y")
    x += 1
    session.run_with_iobinding(binding)
    assert (copy.tolist(), value.numpy().tolist()) == ((2 - x).tolist(), (1 - x).tolist())


def test_an_output_that_is_bound_to_no_memory_may_change_its_shape():
    (binding := (session := session_of(lahar.ort, NEGATION)).io_binding()).bind_output("y")
    for x in (iota(2, 3), iota(2, 3) + 1, iota(1, 2)):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].numpy().tolist() == (-x).tolist()


@both
def test_before_a_run_the_outputs_are_what_was_bound(ort):
    binding = weighted(ort).io_binding()
    assert binding.get_outputs() == binding.copy_outputs_to_cpu() == []
    binding.bind_output("z")
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(X))
    z, y = binding.get_outputs()
    assert (z.has_value(), z.is_tensor(), y.numpy().tolist()) == (False, False, X.tolist())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_outputs_may_overwrite_one_anothers_inputs(device):
    text = "g (float[2, 2] a, float[2, 2] b) => (float[2, 2] c, float[2, 2] d) { c = Transpose(a) d = Identity(b) }"
    a, b = (lahar.ort.OrtValue.ortvalue_from_numpy(x, device) for x in (X.copy(), -X))
    binding = (session := session_of(lahar.ort, text)).io_binding()
    for name, output, value in [("a", "d", a), ("b", "c", b)]:
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(output, value)
    session.run_with_iobinding(binding)
    assert (a.numpy().tolist(), b.numpy().tolist()) == ((-X).tolist(), X.T.tolist())


def test_no_buffer_is_written_if_one_does_not_fit():
    binding, y, z = (session := weighted(lahar.ort)).io_binding(), np.zeros(4, "f4"), np.zeros(2, "f4")
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, [2, 2], y.ctypes.data)
    binding.bind_output("z", "cpu", 0, np.float32, [1, 2], z.ctypes.data)
    with pytest.raises(lahar.InputError, match=r"'z' is float32 \(2, 2\), so it cannot be written into"):
        session.run_with_iobinding(binding)
    assert not (y.any() or z.any())


@pytest.mark.parametrize(
    ("element_type", "shape"), [(None, [2]), (object, [2]), (">f4", [2]), (99, [2]), (np.float32, [-2, -2])]
)
def test_a_buffer_that_could_be_misread_is_refused(element_type, shape):
    with pytest.raises(lahar.InputError):
        weighted(lahar.ort).io_binding().bind_input("x", "cpu", 0, element_type, shape, X.ctypes.data)


def packed_by_onnx(array):
    return onnx.numpy_helper.from_array(array).raw_data


def drawn(name, shape):
    """Returns ONNX's number for a type, and an array of it."""
    if not hasattr(onnx.TensorProto, name.upper()):
        pytest.skip(f"onnx {onnx.__version__} has no {name}")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(number := onnx.TensorProto.DataType.Value(name.upper()))
    return number, np.random.default_rng(number).integers(-8, 8, shape).astype(np.int8).astype(dtype)


INTEGERS = ["int4", "uint4", "int2", "uint2"]


@pytest.mark.parametrize(
    ("ort", "name"),
    [*((ort, name) for ort in (lahar.ort, onnxruntime) for name in INTEGERS), (lahar.ort, "float4e2m1")],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_elements_of_under_a_byte_are_packed_in_bound_buffers(ort, name):
    number, _ = drawn(name, 0)
    narrowing = session_of(ort, f"g (float[n] x) => ({name}[n] y) {{ y = Cast<to = {number}>(x) }}")
    widening = session_of(ort, f"g ({name}[n] x) => (float[n] y) {{ y = Cast<to = 1>(x) }}")
    for session in (narrowing, widening):
        session.set_providers([("CPUExecutionProvider", {"lahar_device": "host"})])
    for count in range(1, 10):
        x, buffer = drawn(name, count)[1], np.full(16, 0xEE, np.uint8)
        (binding := narrowing.io_binding()).bind_cpu_input("x", x.astype(np.float32))
        binding.bind_output("y", "cpu", 0, number, [count], buffer.ctypes.data)
        narrowing.run_with_iobinding(binding)
        assert buffer.tobytes() == packed_by_onnx(x).ljust(16, b"\xee")
        (made,) = narrowing.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x.astype(np.float32))})
        assert (bytes_of(made), made.shape()) == (packed_by_onnx(x), [count])

        (binding := widening.io_binding()).bind_input("x", "cpu", 0, number, [count], buffer.ctypes.data)
        binding.bind_output("y")
        widening.run_with_iobinding(binding)
        viewed = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(buffer[:count], number)
        for (y,) in (binding.copy_outputs_to_cpu(), widening.run(None, {"x": viewed})):
            assert y.tolist() == x.astype(np.float32).tolist()


@both
@pytest.mark.parametrize("name", [*INTEGERS, "float4e2m1", "bfloat16"])
def test_a_value_of_a_narrow_type_is_updated_from_its_bits(ort, name):
    number, x = drawn(name, (3, 3))
    value = ort.OrtValue.ortvalue_from_shape_and_type([3, 3], number)
    value.update_inplace(np.frombuffer(packed_by_onnx(x).ljust(x.nbytes), f"u{x.itemsize}"))
    assert (bytes_of(value), value.data_type(), value.element_type()) == (packed_by_onnx(x), f"tensor({name})", number)


@pytest.mark.parametrize("name", [*INTEGERS, "float4e2m1", "float6e2m3", "float6e3m2"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3)], ids=str)
def test_an_array_with_one_element_in_each_byte_is_packed(name, shape):
    value = lahar.ort.OrtValue.ortvalue_from_numpy(x := drawn(name, shape)[1].T)
    assert (bytes_of(value), value.numpy().tolist()) == (packed_by_onnx(x), x.tolist())
    value.update_inplace(np.ones_like(x))
    assert bytes_of(value) == packed_by_onnx(np.ones_like(x))
    assert not value.numpy().flags.writeable


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_four_bit_values_pass_through_the_device(device):
    session = session_of(lahar.ort, "g (int4[n] x) => (int4[n] y, int4[n] z) { y = Identity(x) z = Identity(x) }")
    x, buffer, binding = np.arange(1, 7).astype(ml_dtypes.int4), np.zeros(6, np.uint8), session.io_binding()
    binding.bind_ortvalue_input("x", lahar.ort.OrtValue.ortvalue_from_numpy(x, device))
    binding.bind_output("y", "cpu", 0, ml_dtypes.int4, [6], buffer.ctypes.data)
    binding.bind_output("z", device)
    session.run_with_iobinding(binding)
    z = binding.get_outputs()[1]
    assert buffer.tolist() == [0x21, 0x43, 0x65, 0, 0, 0]
    assert (z.tensor_size_in_bytes(), z.numpy().tolist()) == (3, [1, 2, 3, 4, 5, 6])
