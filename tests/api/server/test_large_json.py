"""Large JSON is parsed and written beside the event loop, which goes on answering."""

import codecs
import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest

import lahar
from benchmarks.serving import serving
from tests.graphs.samples import scaling

pytestmark = pytest.mark.no_device


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lahar.save(scaling(), path := tmp_path_factory.mktemp("models") / "twice")
    with serving(f"twice={path}", "--device", "host") as server:
        yield server
        children = psutil.Process(server.pid).children()
    assert not psutil.wait_procs(children, 30)[1]


def ask(server, path, body=None, headers=None):
    with closing(HTTPConnection(server.address, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def request(count, data=None):
    data = data or json.dumps(list(range(count)))
    return f'{{"inputs": [{{"name": "x", "datatype": "FP32", "shape": [1, {count}], "data": {data}}}]}}'.encode()


def infer(server, body, headers=None):
    return ask(server, "/v2/models/twice/infer", body, headers)


def doubles(server, count, prefix=b""):
    status, answer = infer(server, prefix + request(count))
    return status == 200 and json.loads(answer)["outputs"][0]["data"] == (2 * np.arange(count)).tolist()


@pytest.mark.parametrize("count", [3, 50_000])
def test_json_may_begin_with_a_byte_order_mark(server, count):
    assert doubles(server, count, codecs.BOM_UTF8)


@pytest.mark.parametrize(
    ("body", "status"),
    [(lambda: request(1, "[" + "[]," * 5_500_000 + "[]]"), 400), (lambda: request(1_500_000), 200)],
    ids=["empty lists", "numbers both ways"],
)
def test_health_checks_are_answered_meanwhile(server, body, status):
    deflated, waits = zlib.compress(body(), 1), []
    with ThreadPoolExecutor(1) as pool:
        start, answer = time.perf_counter(), pool.submit(infer, server, deflated, {"Content-Encoding": "deflate"})
        while not answer.done():
            asked = time.perf_counter()
            assert ask(server, "/v2/health/live")[0] == 200
            waits.append(time.perf_counter() - asked)
            time.sleep(0.02)
    assert answer.result()[0] == status
    assert max(waits) < (time.perf_counter() - start) / 3


def test_a_worker_that_has_died_is_replaced(server):
    assert doubles(server, 50_000)
    (worker,) = psutil.Process(server.pid).children()
    worker.kill()
    while worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert doubles(server, 50_000)
