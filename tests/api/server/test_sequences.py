"""Triton's sequence extension, through Triton's own client."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import lahar
from benchmarks.serving import serving
from tests.answers import assert_close
from tests.graphs.decoders import Reference, grouped
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device

SUM = "sum=sum", "--carry", "sum:next=total"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lahar.save(graph_of(lambda b, x, total: {"next": total + x, "y": total + x}, x=(1,), total=(1,)), folder / "sum")
    lahar.save(graph_of(lambda b, x: -x, x=(1,)), folder / "minus")
    lahar.save(grouped(1), folder / "decoder")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(*SUM, "minus=minus", "decoder=decoder", cwd=folder) as server:
        yield server


def infer(server, model, feeds, key, start=False, end=False):
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feeds.items()
    ]
    with triton.InferenceServerClient(server.address) as client:
        answer = client.infer(model, inputs, sequence_id=key, sequence_start=start, sequence_end=end)
    return {x["name"]: answer.as_numpy(x["name"]) for x in answer.get_response()["outputs"]}


def add(server, key, *numbers, **flags):
    (y,) = infer(server, "sum", {"x": np.float32(numbers)}, key, **flags).values()
    return y.item()


def metric(server, name):
    with urlopen(f"http://{server.address}/metrics") as answer:
        return next(float(x.split()[-1]) for x in answer.read().decode().splitlines() if x.startswith(name))


def test_conversations_at_once_each_get_their_own_logits(server):
    def talk(key):
        reference = Reference(grouped(1))
        for step, new in enumerate([3 * key, 1, 1, 1, 1]):
            feeds = reference.feeds(new, key)
            assert_close(infer(server, "decoder", feeds, key, step == 0, step == 4), reference.run(feeds), 1e-4)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(talk, [1, 2, 3]))
    assert metric(server, 'lahar_sequences{model="decoder"}') == 0


def test_a_sequence_starts_goes_on_restarts_and_ends(server):
    assert [add(server, 7, 1, start=True), add(server, "7", 10, start=True), add(server, 7, 2)] == [1, 10, 3]
    assert [add(server, 7, 5, start=True), add(server, 7, 1, end=True), add(server, "7", 1, end=True)] == [5, 6, 11]
    with pytest.raises(InferenceServerException, match=r"400.*no sequence 7"):
        add(server, 7, 1)


@pytest.mark.parametrize("flags", [{}, {"start": True}, {"end": True}])
def test_a_bad_request_changes_no_sequence(server, flags):
    add(server, 8, 1, start=True)
    with pytest.raises(InferenceServerException, match=r"400.*'x'"):
        add(server, 8, 1, 2, **flags)
    assert add(server, 8, 1, end=True) == 2


@pytest.mark.parametrize("key", [-1, 2**64, "x" * 129, 1.5])
def test_a_bad_id_is_refused(server, key):
    with pytest.raises(InferenceServerException, match=r"400.*'sequence_id' must be"):
        add(server, key, 1, start=True)


def test_a_request_that_needs_no_state_gets_none(server):
    assert_close(infer(server, "minus", {"x": np.float32([1])}, 9), {"y": np.float32([-1])})
    feeds = {"x": np.float32([1]), "total": np.float32([2])}
    assert_close(infer(server, "sum", feeds, 9), {"next": np.float32([3]), "y": np.float32([3])})


def test_a_sequence_on_a_model_that_carries_nothing_is_told_of_the_option(server):
    with pytest.raises(InferenceServerException, match=r"400.*--carry"):
        infer(server, "minus", {}, 9, start=True)


def test_a_request_cannot_feed_the_state_of_a_sequence_that_is_open(server):
    add(server, 10, 1, start=True)
    with pytest.raises(InferenceServerException, match=r"400.*sequence 10 is open and carries"):
        infer(server, "sum", {"x": np.float32([1]), "total": np.float32([2])}, 10, start=True)
    assert add(server, 10, 1, end=True) == 2


def test_a_misspelt_parameter_of_a_sequence_is_refused(server):
    x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([1]))
    add(server, 11, 1, start=True)
    with (
        triton.InferenceServerClient(server.address) as client,
        pytest.raises(InferenceServerException, match=r"400.*no parameter 'sequence_begin'"),
    ):
        client.infer("sum", [x], sequence_id=11, parameters={"sequence_begin": True})
    assert add(server, 11, 1, end=True) == 2


def test_sequences_are_bounded_and_idle_ones_expire(folder):
    with serving(*SUM, "--max-sequences", 2, "--sequence-timeout", 2, cwd=folder) as server:
        assert [add(server, key, 1, start=True) for key in (1, 2)] == [1, 1]
        with pytest.raises(InferenceServerException, match=r"503.*2 sequences"):
            add(server, 3, 1, start=True)
        total, deadline = 1, time.monotonic() + 60
        while metric(server, "lahar_sequences{") == 2:
            assert add(server, 1, 1) == (total := total + 1) and time.monotonic() < deadline
            time.sleep(0.05)
        assert [add(server, 3, 1, start=True), add(server, 1, 1)] == [1, total + 1]
        with pytest.raises(InferenceServerException, match="no sequence 2"):
            add(server, 2, 1)


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ("next=total", "NAME:OUTPUT=INPUT"),
        ("sum:z=total", "no output 'z'"),
        ("sum:next=x --carry sum:next=total", "to both 'x' and 'total'"),
    ],
)
def test_a_bad_carry_is_refused_before_serving(command_line, folder, carry, message):
    process = command_line("serve", f"sum={folder / 'sum'}", "--carry", *carry.split())
    assert process.returncode and message in process.stderr
