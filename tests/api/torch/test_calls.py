"""A compiled function does what eager mode does: to its results, to its inputs, and where the device cannot run it."""

import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import lahar
from lahar._torch import compiled as compiling
from lahar._torch import mirrors
from tests.api.torch.compiling import assert_as_eager, compiled

pytestmark = pytest.mark.no_device


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def iota(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape).clone()


def test_strides_and_offsets_of_inputs_are_honoured_and_results_have_eagers():
    t, image = iota(10) / 10, torch.randn(2, 3, 4, 5)
    layouts = image, image.to(memory_format=torch.channels_last), image.transpose(1, 3)
    assert_as_eager(torch.exp, t[0:4], t[5:9], t[::2], t[:1].expand(4), *layouts)


def test_only_inputs_with_symbols_take_the_slow_way_to_a_stand_in(monkeypatch):
    slow, stand_in = [], compiling._stand_in

    def watched(example, context):
        with patch.object(context.fake_mode, "from_tensor", wraps=context.fake_mode.from_tensor) as from_tensor:
            fake = stand_in(example, context)
        slow.extend([tuple(example.shape)] if from_tensor.called else [])
        return fake

    monkeypatch.setattr(compiling, "_stand_in", watched)
    weight = torch.rand(3)
    assert_as_eager(lambda x: x * weight, torch.rand(2, 3), torch.rand(4, 3), torch.rand(5, 3))
    assert slow == [(4, 3)]


def test_a_negated_view_is_read_as_negated():
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert compiled(lambda x: x + 1)(x).tolist() == [-1, 5]


def test_a_write_to_a_view_shows_in_its_base():
    def function(x, y):
        x[1] = y.sum()
        y.mul_(2)
        return x + 1

    assert_as_eager(function, (iota(10)[3:8], iota(2)), (iota(10)[1:6], iota(2)))


def test_inputs_may_be_swapped_in_place():
    def swap(a, b):
        old = a.clone()
        a[1:], b[1:] = b[1:], old[1:]
        return a * b

    assert_as_eager(swap, (iota(4), iota(4) + 10))


def test_inputs_that_overlap_see_each_others_writes():
    def function(a, b):
        a.add_(1)
        return a * b

    t = iota(10)
    assert_as_eager(function, (iota(5), iota(5)), (t[:5], t[5:]), (t[::2], t[1::2]))
    with pytest.warns(match="shares memory"):
        assert_as_eager(function, (t[:5], t[3:8]), (iota(5), iota(5)), (t[3:8], t[:5]), fallback=True)
    array = t.numpy()
    with pytest.raises(lahar.UnsupportedError, match="shares memory"):
        compiled(function)(torch.from_numpy(array[:5]), torch.from_numpy(array[3:8]))
    assert t.tolist() == list(range(10))


def test_as_strided_reads_the_elements_that_it_does_in_eager_mode():
    def after_a_write(x):
        y = x * 2
        y.transpose(0, 2).masked_fill_(x.transpose(0, 2) > 20, 1)
        return y.as_strided((5,), (2,)) + 1

    with pytest.warns(match="as_strided after a write"):
        assert_as_eager(after_a_write, iota(3, 4, 5), fallback=True)
    with pytest.warns(match="as_strided, in a call"):
        assert_as_eager(lambda x: x.as_strided((2,), (1,), 1) + 1, iota(9)[:4], iota(9)[1:5], fallback=True)


def test_results_share_memory_exactly_where_eagers_do():
    def function(x):
        y = x + 1
        return y, y[1], y.clone(), x[0]

    fast, x = compiled(function), iota(2, 2)
    whole, row, clone, of_input = fast(x)
    fast(x + 100)
    row.zero_()
    of_input.fill_(7)
    assert [t.tolist() for t in (whole, clone, x)] == [[[1, 2], [0, 0]], [[1, 2], [3, 4]], [[7, 7], [2, 3]]]
    assert whole.resize_(9).shape == (9,)


@pytest.mark.parametrize(("fullgraph", "dynamic"), [(True, None), (False, None), (False, True)])
def test_a_number_never_goes_stale(fullgraph, dynamic):
    def function(x, top):
        return x.clamp(max=top) * top, torch.nn.functional.layer_norm(x, [4], eps=top), x / (top + 1)

    options, x = {"fullgraph": fullgraph, "dynamic": dynamic}, iota(4)
    assert_as_eager(function, *((x, top) for top in (0.5, 1.5, 2.5, 0.5, 2, 3)), **options)
    assert_as_eager(lambda x, top: x * top + 1, *((x, top) for top in (0.5, 1.5, 2.5, 0.5, -1e30)), **options)
    assert_as_eager(lambda x, n: x[:n] + n, *((iota(12), n) for n in (2, 3, 4, 5, 6, 7, 20, -3, 0)), **options)


def test_arithmetic_on_python_integers_does_not_wrap_around():
    seeds = (2, 3, 2**40, 12345, -(2**62))
    assert_as_eager(lambda x, seed: x + (seed * 6364136223846793005 + 1) % 1000, *((iota(3), n) for n in seeds))


def test_a_call_that_fails_on_the_device_draws_its_random_numbers_once():
    def function(x, n):
        return x * torch.rand(3) + x[: n % 2 + 2].sum()

    def draws(function):
        torch.manual_seed(3)
        return function(iota(3), 2**70)

    with pytest.warns(match="fails on the device"):
        assert_close(draws(compiled(function, dynamic=True, fallback=True)), draws(function))


def test_random_numbers_are_eagers():
    def function(x):
        torch.rand(2)
        return x + torch.rand(3), torch.randn_like(x) * x, torch.nn.functional.dropout(x + 1, 0.5)

    def draws(function):
        torch.manual_seed(3)
        return [function(iota(3)) for _ in range(2)]

    assert_close(draws(compiled(function)), draws(function))


def test_a_new_length_takes_no_new_trace_once_the_graph_is_dynamic(traces, cache):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    fast = compiled(layer)
    for length in (10, 11, 12, 30, 47, 13):
        x = torch.randn(2, length, 16)
        assert_close(fast(x), layer(x))
    assert len(traces) == 2


def test_an_operator_that_lahar_lacks_runs_in_pytorch_with_one_warning():
    def function(x):
        y = x.sin()
        return twice(twice(y.t()) + 1).cos() + y.t()[: x.shape[1]]

    with pytest.warns(match=r"tests\.twice") as caught:
        assert_as_eager(function, iota(2, 3), iota(4, 5), iota(6, 7), fallback=True)
    assert sum("Lahar" in str(x.message) for x in caught) == 1
    with pytest.raises(lahar.UnsupportedError, match=r"tests\.twice"):
        compiled(function)(iota(2, 3))


def test_sizes_that_depend_on_data_cross_between_the_device_and_pytorch():
    def function(x):
        found = twice(x[x > 2] + 1)
        return found.sum() + torch.arange(found.shape[0]), int((x > 0).sum()) * x

    with warnings.catch_warnings(action="ignore"):
        assert_as_eager(function, iota(6), iota(6) - 9, iota(8), fallback=True)


def masked_sum(x, n):
    chosen = x[x < n]
    return (chosen + x[:3]) * chosen.shape[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: torch.arange(n) + x[:3],
        lambda x, n: torch.arange(n.sum()) + x[:3],
        lambda x, n: (torch.arange(n) + torch.arange((x < 3).sum())).float().mean(),
        masked_sum,
    ],
    ids=["input", "computed", "two numbers", "mask"],
)
def test_a_size_that_pytorch_assumes_of_the_data_is_checked(function):
    """PyTorch takes both operands to have 3 elements, but eager mode broadcasts one that has only 1."""
    fast, x = compiled(function), torch.arange(6.0)
    assert_close(fast(x, torch.tensor(3)), function(x, torch.tensor(3)))
    with pytest.raises((lahar.InputError, RuntimeError), match=r"PyTorch assumes|Runtime assertion"):
        fast(x, torch.tensor(1))


@pytest.mark.parametrize(
    "function",
    [lambda x, n: torch.arange(n) + x, lambda x, n: torch.arange(x[x < n].shape[0]) + x],
    ids=["number", "mask that is only counted"],
)
def test_a_size_that_pytorch_assumes_to_equal_a_free_one_is_checked(function):
    """PyTorch uses the length of x in its place, and so has no further use for the node that finds it."""
    fast, x = compiled(function, dynamic=True), torch.arange(4.0)
    assert_close(fast(x, torch.tensor(4)), function(x, torch.tensor(4)))
    with pytest.raises(lahar.InputError, match="PyTorch assumes"):
        fast(x, torch.tensor(1))


def test_a_call_that_breaks_such_an_assumption_falls_back():
    calls = [(iota(3), torch.tensor(n)) for n in (3, 1)]
    with pytest.warns(match="PyTorch assumes"):
        assert_as_eager(lambda x, n: torch.arange(n) + x, *calls, fallback=True)


def test_a_loop_on_the_device_gives_back_a_python_number():
    def function(x):
        count, y = torch.while_loop(lambda n, y: y.sum() < 50, lambda n, y: (n + 1, y * 2), (0, x))
        return y + count, count

    assert_as_eager(function, iota(3), iota(3) + 5)


def test_a_bad_index_raises_as_in_eager_mode_and_writes_nothing():
    def function(table, rows, count):
        count.add_(1)
        return table[rows] + 1

    count = torch.zeros(1)
    with pytest.raises(IndexError):
        compiled(lambda x, rows: x[rows] + 1, fallback=True)(iota(3), torch.tensor([3]))
    with pytest.raises(lahar.InputError, match="out of range"):
        compiled(function)(iota(3), torch.tensor([3]), count)
    assert count == 0


def test_a_bad_option_is_named():
    with pytest.raises(lahar.InputError, match="no option 'precission'"):
        compiled(torch.exp, precission="fp16")(iota(2))
    with pytest.raises(lahar.InputError, match="precision must be"):
        compiled(torch.exp, precision="fp8", fallback=True)(iota(2))


def test_with_gradients_on_the_forward_pass_runs_and_the_backward_pass_raises():
    layer, x = torch.nn.Linear(3, 2), iota(4, 3)
    with torch.enable_grad():
        y = compiled(layer)(x)
        assert_close(y, layer(x))
        with pytest.raises(lahar.UnsupportedError, match="is for inference"):
            (y.mul_(2).sum() + layer.bias.sum()).backward()
        assert not compiled(torch.exp)(x).requires_grad
    with torch.inference_mode():
        made_here = torch.nn.Linear(3, 2)
        assert_close(compiled(made_here)(x * 2), made_here(x * 2))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]])
@pytest.mark.parametrize("source", [0, 1])
def test_no_gradient_passes_through_a_write_to_an_input(source, view):
    def function(x, y, count):
        x.mul_(y)
        count.add_(1)

    arguments = [iota(3), torch.tensor(2.0), torch.zeros(1)]
    with torch.enable_grad():
        arguments[source] = arguments[source].requires_grad_() * 1
        x, y, count = arguments
        compiled(function)(view(x), y, count)
        assert (x.tolist(), count.requires_grad) == ([0, 2, 4], False)
        with pytest.raises(lahar.UnsupportedError, match="is for inference"):
            (x.sum() + y).backward()


@pytest.mark.parametrize("source", [lambda leaf: leaf + 1, lambda leaf: (leaf + 1)[:], lambda leaf: leaf[:]])
def test_a_write_under_no_grad_leaves_an_inputs_gradient_alone(source):
    def function(x):
        with torch.no_grad():
            x.mul_(2)

    with torch.enable_grad():
        compiled(function)(x := source(leaf := iota(3).requires_grad_()))
        x.sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1]


def test_forward_mode_differentiation_keeps_its_tangents():
    """PyTorch 2.13 hands such a call to the back end, which falls back. 2.14 does not trace it."""
    with forward_ad.dual_level(), warnings.catch_warnings(action="ignore"):
        y = compiled(lambda x: x * x, fullgraph=False, fallback=True)(forward_ad.make_dual(iota(3), torch.ones(3)))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [0, 2, 4]


def test_a_small_input_that_was_written_in_part_can_be_resized():
    def function(x):
        x[1] = 5
        return x + 1

    compiled(function)(x := iota(4))
    assert x.resize_(100).fill_(1).sum() == 100


@pytest.mark.parametrize(("write", "width"), [("index_copy", 300), ("index_put", 300), ("slice", 300), ("slice", 3)])
def test_a_cache_that_is_written_in_part_is_uploaded_only_when_somebody_else_writes_it(write, width, monkeypatch):
    def step(cache, place, row):
        if write == "index_copy":
            cache.index_copy_(1, place, row * 2)
        else:
            cache[:, place if write == "index_put" else slice(2, 3)] = row * 2
        return cache.sum(1)

    uploads, upload = [], mirrors.Mirror.__init__
    monkeypatch.setattr(mirrors.Mirror, "__init__", lambda *given: uploads.append(1) or upload(*given))
    fast, ours, theirs = compiled(step), torch.zeros(2, 6, width), torch.zeros(2, 6, width)
    for place in range(6):
        if place == 3:
            ours.data[0, 0] = theirs[0, 0] = 100
        arguments = torch.tensor([place]), torch.randn(2, 1, width)
        assert_close((fast(ours, *arguments), ours), (step(theirs, *arguments), theirs))
    assert len(uploads) == 2


def test_threads_share_a_compiled_module():
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    fast, inputs = compiled(layer), torch.randn(64, 2, 8)
    with torch.enable_grad(), ThreadPoolExecutor(4) as pool:
        fast(inputs[0])
        assert_close(torch.stack(list(pool.map(fast, inputs))), layer(inputs))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_falls_back():
    fast = compiled(lambda x: x + 1, fallback=True)
    fast(iota(2))
    if not (child := os.fork()):
        is_right = False
        try:
            with pytest.warns(match="forked process"):
                results = [fast(iota(size)).tolist() for size in (2, 3)]  # The second needs a new graph.
            is_right = results == [[1, 2], [1, 2, 3]]
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_interrupts_a_call_and_the_process_then_ends_in_silence():
    script = """if True:
        import signal, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
        def long(x):
            for _ in range(100):
                x = (x @ x).tanh()
            return x
        fast = torch.compile(long, backend="lahar", dynamic=True, options={"device": "vulkan"})
        small, large = torch.eye(64), torch.eye(2000)
        fast(small)
        print(flush=True)
        try:
            fast(large)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        print(torch.allclose(fast(small), long(small)))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(timeout=120), process.returncode) == ("interrupted\nTrue\n", "", 0)
