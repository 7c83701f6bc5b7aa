"""`lahar serve` under 64 clients on loopback, with and without batching."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnx
import psutil
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from benchmarks import models
from benchmarks.timing import check, report

CLIENTS = 64
JSON_LENGTH = "Inference-Header-Content-Length"


def measure(device):
    import onnxruntime

    print(f"{CLIENTS} clients, each asking MiniLM about a sentence of 16 tokens at a time")
    model, sentences = models.model("minilm"), models.feeds("minilm", batch=CLIENTS, length=16)
    items = [{name: array[[row]] for name, array in sentences.items()} for row in range(CLIENTS)]
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    cases = [(item, {"last_hidden_state": peer.run(None, item)[0]}) for item in items]
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "minilm.onnx")
        for name, rows in {"without batching": 1, "with batching": 32}.items():
            with serving(f"minilm={path}", "--device", device, "--max-batch", rows) as server:
                load(server, "minilm", cases, each=8)
                before, start = resident(server), time.perf_counter()
                latencies = load(server, "minilm", cases, each=16)
                rates.append(len(latencies) / (time.perf_counter() - start))
                report(name, rates[-1], unit=" a second")
                report("  p99", np.percentile(latencies, 99) * 1e3, unit=" ms")
                report("  resident memory over that after warming up", resident(server) / before, at_most=1.1)
    report("throughput with batching over that without", rates[1] / rates[0])


@contextmanager
def serving(*arguments, program=("-m", "lahar"), **options):
    """The process of a server on a free port, with its `address`."""
    command = [sys.executable, *program, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            _, _, server.address = server.stdout.readline().strip().partition("http://")
            if not server.address:
                raise RuntimeError("the server did not start")
            yield server
        finally:
            server.kill()


def resident(server):
    return psutil.Process(server.pid).memory_info().rss


def triton_inputs(feeds, binary=True):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in feeds.items()
    ]


def load(server, model, cases, each):
    """Every client asks `each` times, and checks every answer. A case is feeds and outputs. Gives the latencies."""
    bodies = [triton.InferenceServerClient.generate_request_body(triton_inputs(feeds)) for feeds, _ in cases]

    def client(first):
        latencies = []
        with closing(HTTPConnection(server.address, timeout=300)) as connection:
            for turn in range(first, first + each):
                (body, length), (_, expected) = bodies[turn % len(cases)], cases[turn % len(cases)]
                start = time.perf_counter()
                connection.request("POST", f"/v2/models/{model}/infer", body, {JSON_LENGTH: length})
                answer = (response := connection.getresponse()).read()
                latencies.append(time.perf_counter() - start)
                if response.status != 200:
                    raise SystemExit(f"the server answered {response.status}: {answer}")
                result = triton.InferResult.from_response_body(answer, header_length=response.headers[JSON_LENGTH])
                for name, array in expected.items():
                    check("the server", result.as_numpy(name), array)
        return latencies

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate(list(pool.map(client, range(CLIENTS))))
