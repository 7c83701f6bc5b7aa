"""A stream of single items, beside `run` in a loop."""

import numpy as np

import lahar
from benchmarks import models
from benchmarks.timing import check, in_turns, report


def measure(device):
    random, b = np.random.default_rng(0), lahar.GraphBuilder()
    x = b.input("x", "float32", ("batch", 64))
    for _ in range(40):
        x = x @ np.linalg.qr(random.standard_normal((64, 64)))[0]
    print("single rows through 40 MatMuls of width 64")
    race(b.build({"y": x}), [{"x": row} for row in random.standard_normal((1000, 1, 64), np.float32)], device, 5)

    print("MiniLM on sentences of 5 to 40 tokens")
    sentences = [models.feeds("minilm", length=length) for length in random.integers(5, 41, 200)]
    race(lahar.load(models.model("minilm")), sentences, device, None, pad={"sequence_length": 4})


def race(graph, items, device, target, **options):
    with lahar.Runner(graph, device) as runner:
        contenders = {
            "run in a loop": lambda: [runner.run(item) for item in items],
            "stream": lambda: list(runner.stream(items, **options)),
        }
        for looped, streamed in zip(*(run() for run in contenders.values()), strict=True):
            check("the stream", *streamed.values(), *looped.values())
        times = in_turns(contenders, rounds=5)
    for name, time in times.items():
        report(name, len(items) / time, unit=" a second")
    report("the stream's speed over the loop", times["run in a loop"] / times["stream"], at_least=target)
