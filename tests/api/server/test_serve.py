import gzip
import json
import os
import signal
import socket
import subprocess
import time
import zlib
from contextlib import ExitStack, closing
from functools import partial, reduce
from http.client import HTTPConnection

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import lahar
from benchmarks.serving import CLIENTS, JSON_LENGTH, load, resident, serving, triton_inputs
from lahar.graphs.ir.dtypes import PLAIN_DTYPES
from tests.answers import assert_close, normal, python
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device

W = normal(3, 4)
INFER = "/v2/models/dense/infer"
X = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
GOOD = json.dumps({"inputs": [X]}).encode()
LIMIT = 1 << 20

COUNTING = """
<ir_version: 10, opset_import: ["": 17]>
counting (int64 n) => (float y) {
    zero = Constant<value = float {0}>()
    y = Loop(n, "", zero) <body = step (int64 i, bool go, float x) => (bool on, float z) {
        one = Constant<value = float {1}>()
        z = Add(x, one)
        on = Less(x, z)
    }>
}
"""


def dense(x):
    return {"y": np.maximum(x @ W, 0), "minus": -x}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graphs = {
        "dense": graph_of(lambda b, x: {"y": b.Relu(x @ W), "minus": -x}, x=("batch", 3)),
        "echo": graph_of(
            lambda b, *xs: {f"{name}_out": b.Identity(x) for name, x in zip(sorted(PLAIN_DTYPES), xs, strict=True)},
            **{name: (np.dtype(name).type, None, 2) for name in sorted(PLAIN_DTYPES)},
        ),
        "square": graph_of(lambda b, x: x @ b.Transpose(x), x=("batch", 1)),
    }
    for name, graph in graphs.items():
        lahar.save(graph, folder / name)
    onnx.save(onnx.parser.parse_model(COUNTING), folder / "counting")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """Whatever its clients do, it must stay up and log no traceback."""
    models = [f"{name}={name}" for name in ("dense", "echo", "square", "counting")]
    limits = ["--max-body", LIMIT, "--memory-limit", "64MiB"]
    with (folder / "log").open("w") as log, serving(*models, *limits, cwd=folder, stderr=log) as server:
        yield server
        assert server.poll() is None
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def after(prelude):
    return "-c", f"{prelude}\nfrom lahar._cli.commands import main; main()"


def connect(server):
    return closing(HTTPConnection(server.address, timeout=60))


def ask(server, path, body=None, headers=None):
    with connect(server) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return reply(connection)


def reply(connection):
    body = (response := connection.getresponse()).read()
    return response.status, json.loads(body) if response.headers["Content-Type"] == "application/json" else body


def begin(connection, length):
    """Sends a request's head, and holds its body back."""
    connection.request("POST", INFER, None, {"Content-Length": length})
    return connection


def metric(server, name, **labels):
    families = text_string_to_metric_families(ask(server, "/metrics")[1].decode())
    return sum(x.value for family in families for x in family.samples if (x.name, x.labels) == (name, labels))


def pending(server, model="dense"):
    return metric(server, "lahar_pending_requests", model=model)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_tritons_client_reads_health_and_metadata(server, client):
    assert server.address.startswith("127.0.0.1:")
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("dense") and client.is_model_ready("dense", "1")
    assert not client.is_model_ready("dense", "2") and not client.is_model_ready("absent")
    assert client.get_server_metadata()["extensions"] == [
        "binary_tensor_data",
        "statistics",
        "sequence",
        "sequence(string_id)",
    ]
    metadata = client.get_model_metadata("dense")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert metadata["outputs"][0] == {"name": "y", "datatype": "FP32", "shape": [-1, 4]}
    with pytest.raises(InferenceServerException, match=r"\[404\] there is no model 'absent'"):
        client.infer("absent", triton_inputs({"x": normal(1, 3)}))


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_the_outputs_that_it_asks_for(client, binary, compression):
    x, wanted = normal(5, 3), [triton.InferRequestedOutput("minus", binary), triton.InferRequestedOutput("y", False)]
    options = {"outputs": wanted, "request_id": 'é\r\n"', "request_compression_algorithm": compression}
    result = client.infer("dense", triton_inputs({"x": x}, binary), **options)
    assert_close({name: result.as_numpy(name) for name in ("y", "minus")}, dense(x))
    assert [("data" in entry) for entry in result.get_response()["outputs"]] == [not binary, True]
    assert result.get_response()["id"] == options["request_id"]


def extremes(name):
    if name == "bool":
        return np.array([[True, False]])
    info = np.finfo(name) if "float" in name else np.iinfo(name)
    return np.array([[info.min, info.max], *[[np.nan, -np.inf]] * ("float" in name)], name)


@pytest.mark.parametrize(("binary", "rows"), [(True, 2), (False, 2), (True, 0), (False, 0)])
def test_every_type_comes_back_exactly(client, binary, rows):
    feeds = {name: extremes(name)[:rows] for name in sorted(PLAIN_DTYPES)}
    inputs = [triton_inputs({name: x}, binary or name == "float16")[0] for name, x in feeds.items()]
    result = client.infer("echo", inputs, outputs=[triton.InferRequestedOutput(f"{x}_out", binary) for x in feeds])
    for name, array in feeds.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_data_may_be_nested_chunked_or_raw(server):
    nested = json.dumps({"inputs": [X | {"data": [[1, 2, 3]]}], "outputs": [{"name": "minus"}]}).encode()
    (output,) = ask(server, INFER, iter([nested[:9], nested[9:]]))[1]["outputs"]
    assert output == X | {"name": "minus", "data": [-1, -2, -3]}
    assert ask(server, INFER, W.T.tobytes(), {JSON_LENGTH: 0})[1].endswith((-W.T).tobytes())


def request(*, tail=b"", outputs=(), **changes):
    text = json.dumps({"inputs": [X | changes], "outputs": outputs}).encode()
    return text + tail, {JSON_LENGTH: len(text)}


def binary_request(size, tail):
    text = json.dumps({"inputs": [X | {"parameters": {"binary_data_size": size}}]}).replace(', "data": [1, 2, 3]', "")
    return text.encode() + tail, {JSON_LENGTH: len(text)}


BAD = {
    "is not JSON": (b"{", {}),
    "can't decode byte": (b"\xff", {}),
    "must be an object": (b"[]", {}),
    "has no 'inputs'": (b"{}", {}),
    "input 'x' is missing": (b'{"inputs": []}', {}),
    "nests too deeply": (b"[" * 500_000, {}),
    "given twice": (json.dumps({"inputs": [X, X]}), {}),
    "'id' of the request must be a string": (json.dumps({"inputs": [X], "id": 3}), {}),
    "no input '\\ud800\\nzzz": request(name="\ud800\n" + "z" * 100_000),
    "no output 'z'": request(outputs=[{"name": "z"}]),
    "'classification'": request(outputs=[{"name": "y", "parameters": {"classification": 2}}]),
    "must be FP32 but is 'BYTES'": request(datatype="BYTES"),
    "must have shape (batch, 3)": request(shape=[3, 1]),
    "from 0 up, but is [-1, 3]": request(shape=[-1, 3]),
    "from 0 up, but is [True, 3]": request(shape=[True, 3]),
    "up to 32": request(shape=[1] * 100_000),
    "3], is larger than a request may be": request(shape=[1 << 62, 3]),
    "0], is larger than a request may be": request(shape=[1 << 62, 0], data=[]),
    "has 3 values, but its shape [2, 3] needs 6": request(shape=[2, 3]),
    "neither flat nor nested": request(data=[[1, 2], 3]),
    "holds '2'": request(data=[1, "2", 3]),
    "holds None": request(data=[1, None, 3]),
    "out of the range of FP32": request(data=[1, 2, 10**400]),
    "both": request(parameters={"binary_data_size": 12}, tail=bytes(12)),
    "2 bytes that belong to no input": binary_request(12, bytes(14)),
    "has -12 bytes": binary_request(-12, bytes(12)),
    "only 8 left": binary_request(12, bytes(8)),
    "has 13 bytes": (bytes(13), {JSON_LENGTH: 0}),
    "but is '999'": (GOOD, {JSON_LENGTH: 999}),
    "but is '-1'": (GOOD, {JSON_LENGTH: -1}),
    "not in gzip": (GOOD, {"Content-Encoding": "gzip"}),
    "cut short": (gzip.compress(GOOD)[:-4], {"Content-Encoding": "gzip"}),
    "goes on after": (zlib.compress(GOOD) + b"more", {"Content-Encoding": "deflate"}),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_request_gets_400_and_its_cause(server, words):
    status, answer = ask(server, INFER, *BAD[words])
    assert status == 400
    assert words in answer["error"]
    assert len(answer["error"]) < 400


def test_other_mistakes_have_their_own_status(server):
    assert ask(server, INFER) == (405, {"error": "Method Not Allowed"})
    status, body = ask(server, "/chat/completions")
    assert status == 404 and "/v1/chat/completions" in body["error"]
    assert ask(server, INFER, GOOD, {"Content-Encoding": "br"})[0] == 415
    assert ask(server, "/v2/models/%22%0Ainjected/infer", GOOD)[0] == 404
    assert b"injected" not in ask(server, "/metrics")[1]
    status, answer = ask(server, "/v2/models/square/infer", bytes(40_000), {JSON_LENGTH: 0})
    assert status == 413
    assert "limit" in answer["error"]


def test_an_integer_is_not_wrapped_or_rounded(server):
    for value, words in {1 << 63: "out of the range of INT64", 1.5: "holds 1.5", True: "holds True"}.items():
        body = json.dumps({"inputs": [{"name": "n", "datatype": "INT64", "shape": [], "data": [value]}]})
        assert words in ask(server, "/v2/models/counting/infer", body)[1]["error"]


def test_an_oversized_request_gets_413(server, client):
    with connect(server) as connection:
        assert reply(begin(connection, 1 << 50))[0] == 413, "before any of it is sent"
        assert connection.sock.recv(1) == b""
    assert ask(server, INFER, GOOD.ljust(LIMIT))[0] == 200
    assert ask(server, INFER, GOOD.ljust(LIMIT + 1))[0] == 413
    assert ask(server, INFER, iter([bytes(LIMIT)] * 16))[0] == 413
    assert ask(server, INFER, gzip.compress(bytes(LIMIT * 64), 1), {"Content-Encoding": "gzip"})[0] == 413
    with pytest.raises(InferenceServerException, match=r"\[413\].*--max-body"):
        client.infer("dense", triton_inputs({"x": np.zeros((2 * LIMIT, 3), np.float32)}))
    assert client.is_server_ready()


@pytest.mark.parametrize(
    "head",
    [
        b"nonsense",
        b"GET /v2 HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: a",
        b"GET /v2 HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    ],
    ids=["nonsense", "h2c", "websocket"],
)
def test_a_broken_connection_ends_only_itself(server, head):
    with connect(server) as connection:
        connection.send(head + b"\r\n\r\n")
        while connection.sock.recv(4096):
            pass
    assert ask(server, INFER, GOOD)[0] == 200


def test_a_client_that_leaves_cancels_its_run(server, client):
    def counted():
        return metric(server, "lahar_requests_total", model="counting", status="499")

    busy = psutil.Process(server.pid).cpu_percent
    assert client.infer("counting", triton_inputs({"n": np.array(3)})).as_numpy("y") == 3
    with connect(server) as connection:
        connection.request("POST", "/v2/models/counting/infer", np.int64(1 << 24).tobytes(), {JSON_LENGTH: 0})
        wait_for(lambda: pending(server, "counting") and busy(0.2) > 10)
    wait_for(lambda: counted() == 1 and busy(0.5) < 3)
    assert not pending(server, "counting")


def test_a_client_that_hangs_up_between_requests_frees_its_socket_at_once(server):
    before = (files := psutil.Process(server.pid).num_fds)()
    for _ in range(20):
        assert ask(server, INFER, GOOD)[0] == 200
    wait_for(lambda: files() <= before)


def test_64_clients_share_batches_and_get_their_own_answers_in_flat_memory(server, client):
    def statistics():
        return client.get_inference_statistics("dense")["model_stats"][0]

    cases = [({"x": x}, dense(x)) for x in (normal(2, 3, seed=seed) + W.T[0] for seed in range(CLIENTS))]
    load(server, "dense", cases, each=6)
    before, memory = statistics(), resident(server)
    requests = len(load(server, "dense", cases, each=20))
    assert resident(server) < memory + (8 << 20)
    now = statistics()
    assert now["inference_count"] - before["inference_count"] == 2 * requests
    assert now["execution_count"] - before["execution_count"] < requests / 2
    assert now["inference_count"] == sum(x["batch_size"] * x["compute_infer"]["count"] for x in now["batch_stats"])
    assert max(x["batch_size"] for x in now["batch_stats"]) <= 32
    phases = now["inference_stats"]
    assert phases["success"]["count"] == phases["queue"]["count"]
    assert phases["success"]["ns"] > sum(x["ns"] for name, x in phases.items() if name.startswith(("queue", "comp")))
    assert abs(now["last_inference"] / 1000 - time.time()) < 60
    assert now in client.get_inference_statistics()["model_stats"]
    assert metric(server, "lahar_requests_total", model="dense", status="200") == phases["success"]["count"]
    assert metric(server, "lahar_batch_rows_sum", model="dense") == now["inference_count"]
    assert metric(server, "lahar_memory_bytes", state="busy") >= W.nbytes


def refuses_connections(server):
    with connect(server) as connection:
        try:
            connection.connect()
        except ConnectionError:
            return True
    return False


def test_a_full_queue_gets_503_and_sigterm_finishes_what_was_accepted(folder):
    with serving("dense=dense", "--max-queue", 2, "--max-batch", 1, cwd=folder) as server, ExitStack() as stack:
        idle, *accepted = (stack.enter_context(connect(server)) for _ in range(3))
        idle.connect()
        for connection in accepted:
            begin(connection, len(GOOD))
        wait_for(lambda: pending(server) == 2)
        status, answer = ask(server, INFER, GOOD)
        assert status == 503
        assert "queue of model 'dense' is full" in answer["error"]
        server.send_signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(server))
        for connection in accepted:
            connection.send(GOOD)
            assert reply(connection)[1]["outputs"][1]["data"] == [-1, -2, -3]
        assert server.wait(30) == 0


def test_a_client_that_stalls_loses_its_place(folder):
    program = after("import lahar._server.bodies as bodies; bodies.PATIENCE = 0.5")
    with serving("dense=dense", "square=square", cwd=folder, program=program) as server:
        with connect(server) as connection:
            assert reply(begin(connection, len(GOOD))) == (408, {"error": "the body stalled after 0 bytes"})
        with connect(server) as connection:
            connection.request("POST", "/v2/models/square/infer", bytes(12_000), {JSON_LENGTH: 0})
            assert connection.getresponse().status == 200
            wait_for(lambda: not pending(server, "square"))
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0


def test_a_token_guards_all_but_health_and_a_lost_device_ends_health(folder):
    prelude = """
from lahar.workers.vulkan import vk
from lahar import DeviceLostError
def call(name, *arguments, call=vk.call):
    if name == "QueueSubmit":
        raise DeviceLostError("the device was lost")
    return call(name, *arguments)
vk.call = call
"""
    options = {"env": os.environ | {"LAHAR_TOKEN": "s3cret"}, "program": after(prelude), "stderr": subprocess.DEVNULL}
    with serving("dense=dense", cwd=folder, **options) as server:
        right = {"Authorization": "Bearer s3cret"}
        for path in ("/v2", "/metrics", "/v2/models/stats", "/v2/models/dense", "/v2/models/dense/ready"):
            assert (ask(server, path)[0], ask(server, path, None, right)[0]) == (401, 200)
        for wrong in ("Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "s3cret", "Bearer é", ""):
            assert ask(server, INFER, bytes(LIMIT), {"Authorization": wrong})[0] == 401
        assert ask(server, "/v2/health/live") == (200, {"live": True})
        assert ask(server, INFER, GOOD, right) == (500, {"error": "the device was lost"})
        assert ask(server, "/v2/health/live") == (503, {"live": False})
        assert ask(server, "/v2/health/ready") == (503, {"ready": False})


@pytest.mark.parametrize(
    ("line", "prelude", "words"),
    [
        ("{model}", "", "is not NAME=MODEL"),
        ("a={model} a={model}", "", "taken by another model"),
        ("stats={model}", "", "taken by a route"),
        ("a={model}", "", "cannot listen on '127.0.0.1'"),
        ("a={model}", "import os; os.environ['LAHAR_TOKEN'] = ''", "the token must be"),
        ("a={model}", "import sys; sys.modules['starlette'] = None", "`serve` extra"),
    ],
)
def test_a_mistake_at_the_start_is_a_short_message(folder, line, prelude, words, command_line):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        models = [word.format(model=folder / "dense") for word in line.split()]
        run = partial(python, after(prelude)[1]) if prelude else command_line
        process = run("serve", *models, "--port", taken.getsockname()[1])
    assert process.returncode == 1
    assert words in process.stderr
    assert "Traceback" not in process.stderr


def test_several_devices_serve_one_model_whose_weights_are_streamed(folder):
    options = "--device", "0", "--device", "host", "--stream-weights", "--memory-limit", "1MiB"
    matrices = [normal(128, 128, seed=seed) / 12 for seed in range(24)]
    lahar.save(graph_of(lambda b, x: reduce(b.MatMul, matrices, x), x=("batch", 128)), folder / "deep")
    with serving("deep=deep", *options, cwd=folder) as server, triton.InferenceServerClient(server.address) as client:
        for x in normal(6, 1, 128):
            assert_close(
                client.infer("deep", triton_inputs({"x": x})).as_numpy("y"), reduce(np.matmul, matrices, x), 1e-4
            )


def test_a_model_that_the_protocol_has_no_type_for_is_refused(command_line):
    assert (
        "'xs' is of type sequence" in command_line("serve", "m=tests/data/version-2.lahar", "--device", "host").stderr
    )
