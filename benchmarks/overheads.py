"""What Lahar itself costs, where the arithmetic is nothing."""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import trio

import lahar
from benchmarks import models, peers
from benchmarks.drafting import Draft
from benchmarks.plans import planning_with
from benchmarks.timing import check, in_turns, report, seconds
from lahar.scheduler.planning.planner import Planner
from lahar.workers.vulkan import backend, vk

FEEDS = {"x": np.ones((1, 8), np.float32)}


def chain(length):
    d, random = Draft(), np.random.default_rng(0)
    x = d.input("x", "float32", (1, 8))
    for _ in range(length):
        x = d.Gemm(x, np.linalg.qr(random.standard_normal((8, 8)))[0].astype(np.float32), np.zeros(8, "f4"), transB=1)
    return d.model(y=(x, "float32", (1, 8)))


def measure(device):
    print("a warm graph of one layer")
    trio.run(one_layer, device)

    print("a shape in a bucket not seen before")
    unseen_bucket(device)

    print("1,000 tiny layers")
    with lahar.Runner(lahar.load(model := chain(1000)), device) as runner, tempfile.TemporaryDirectory() as folder:
        contenders = {"Lahar": lambda: runner.run(FEEDS)["y"]}
        contenders["ncnn"] = peers.ncnn_loaded(peers.ncnn_files(model, FEEDS, Path(folder)), FEEDS)
        check("Lahar", contenders["Lahar"](), contenders["ncnn"]())
        times = in_turns(contenders, 9)
        for name, taken in times.items():
            report(name, taken * 1e3, unit=" ms")
        report("Lahar's speed over ncnn", times["ncnn"] / times["Lahar"], at_least=1)

        def first_result(model):
            with runner.load(lahar.load(model)) as fresh:
                fresh.run(FEEDS)

        with patch.dict(os.environ, LAHAR_CACHE=folder):  # Or a program would be read back, and not compiled.
            times = in_turns({length: partial(first_result, chain(length)) for length in (1000, 10_000)}, 1)
        report("10,000 layers to the first result", times[10_000], unit=" s")
        report("that over 1,000 layers", times[10_000] / times[1000], at_most=13)


async def one_layer(device):
    async with lahar.open_engine(device) as engine:
        model = await engine.load(lahar.load(chain(1)))
        await model.run(FEEDS)
        (((_, _, (family,), _), recording),) = engine._devices[0].backend._recordings.items()
        queue = next(queue for queue in engine._devices[0].backend._device.queues if queue.family == family)
        info = vk.struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=recording.buffers[0])

        def bare():
            vk.call("QueueSubmit", queue.handle, 1, info, vk.ffi.NULL)
            vk.call("QueueWaitIdle", queue.handle)

        bares, runs = [], []
        for _ in range(40):
            bares += [seconds(bare) for _ in range(50)]
            for _ in range(50):
                start = time.perf_counter()
                await model.run(FEEDS)
                runs.append(time.perf_counter() - start)
    report("a bare submit and wait", statistics.median(bares) * 1e6, unit=" µs")
    report("model.run", statistics.median(runs) * 1e6, unit=" µs")
    report("model.run over the bare one", statistics.median(runs) / statistics.median(bares), at_most=6)


def unseen_bucket(device):
    spent = []

    def timed(function):
        def wrapper(*arguments, **options):
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    with (
        planning_with(timed(Planner.plan)),
        patch.object(backend, "record", timed(backend.record)),
        lahar.Runner(lahar.load(models.model("minilm")), device) as runner,
    ):
        runner.run(models.feeds("minilm"))
        dispatches, each = runner.plan(models.feeds("minilm")).dispatches, []
        for length in range(8, 128, 3):
            spent.clear()
            runner.run(models.feeds("minilm", length=length))
            each += [sum(spent) / dispatches] * bool(spent)
    report("planning and recording MiniLM, for each dispatch", statistics.median(each) * 1e6, at_most=100, unit=" µs")
