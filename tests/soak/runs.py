"""Mixed models and shapes, states, streamed weights, cancellations and a driver that fails, under a tight budget."""

import math
import random

import numpy as np
import trio

import lahar
from tests.answers import assert_close, normal, until
from tests.graphs.samples import chain, graph_of, scaling

BUDGET, CLIENTS, WIDTH = 1 << 20, 8, 32

HEAVY = [(normal(WIDTH, 256, seed=n) / 8, normal(256, WIDTH, seed=n) / 32) for n in range(20)]
"""More weights than the whole budget."""


def heavy(x, tanh=np.tanh):
    for up, down in HEAVY:
        x = x + tanh(x @ up) @ down
    return x


def growing(b, x, past):
    present = b.Concat(past, x, axis=0)
    return {"present": present, "y": b.ReduceMax(present, [0])}


def attention(x):
    shares = np.exp((scores := x @ x.T / 8) - scores.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True) @ x


def models():
    """Each takes (n, WIDTH), and has its answer in NumPy."""

    def graph(layers):
        return graph_of(layers, x=("n", WIDTH))

    rotations, matrix = chain(5, WIDTH)
    return [
        (scaling(WIDTH), lambda x: 2 * x),
        (rotations, lambda x: x @ matrix),
        (graph(lambda b, x: b.Softmax(x @ b.Transpose(x) / 8) @ x), attention),
        (graph(lambda b, x: heavy(x, b.Tanh)), heavy),
        (graph(lambda b, x: b.Compress(x, b.ReduceMax(x, [1], keepdims=0) > 2, axis=0)), lambda x: x[x.max(1) > 2]),
        (
            graph(lambda b, x: b.Concat(b.Relu(x), b.Abs(x) @ matrix, axis=1)),
            lambda x: np.hstack([x.clip(0), abs(x) @ matrix]),
        ),
    ]


class Clients:
    def __init__(self, engine, remembering, trial):
        self.engine, self.remembering, self.trial, self.counts = engine, remembering, trial, trial.counts
        self.kinds, self.random, self.pool, self.loaded = models(), random.Random(0), normal(4000, WIDTH), {}

    def rows(self):
        start = self.random.randrange(3000)
        return self.pool[start : start + int(2 ** self.random.uniform(0, 8))]

    async def client(self):
        while not self.trial.is_over:
            number = self.random.randrange(len(self.kinds))
            graph, answer = self.kinds[number]
            if number not in self.loaded or self.random.random() < 0.002:
                fresh = await self.engine.load(graph, max_batch=self.random.choice([1, 64]), stream_weights=True)
                if number in self.loaded:
                    self.loaded[number].close()
                self.loaded[number] = fresh
                self.counts["loads"] += 1
            act = self.random.choices([self.run, self.stream, self.on_device, self.on_state], [20, 1, 3, 1])[0]
            try:
                patience = self.random.uniform(0, 0.01) if self.random.random() < 0.1 else math.inf
                with trio.fail_after(120), trio.move_on_after(patience) as scope:
                    await act(self.loaded[number], answer)
                self.counts["cancelled"] += scope.cancelled_caught
            except (lahar.DisposedError, lahar.OutOfMemoryError) as error:  # A model closed, or tensors in the way.
                self.counts[type(error).__name__] += 1

    async def run(self, model, answer):
        self.check((await model.run({"x": (x := self.rows())}))["y"], answer(x))

    async def stream(self, model, answer):
        items = [self.rows()[:3] for _ in range(12)]
        async with model.stream([{"x": x} for x in items]) as results:
            async for outputs in results:
                self.check(outputs["y"], answer(items.pop(0)))

    async def on_device(self, model, answer):
        with self.engine.scope():
            kept = await model.run({"x": await self.engine.upload(x := self.rows())}, keep=["y"])
            self.check(await self.engine.download(kept["y"]), answer(x))

    async def on_state(self, *_):
        with self.remembering.state() as state:
            for count in range(1, len(rows := self.rows()[:8]) + 1):
                outputs = await self.remembering.run({"x": rows[count - 1 : count]}, state=state)
                self.check(outputs["y"], rows[:count].max(0, keepdims=True))

    def check(self, got, expected):
        assert_close(got, expected.astype(np.float32), 1e-4)
        self.trial.count("right")


async def exercise(trial):
    async with lahar.open_engine("vulkan", workers=3, memory_limit=BUDGET) as engine:
        remembering = await engine.load(graph_of(growing, x=("new", WIDTH), past=("length", WIDTH)), max_batch=8)
        clients = Clients(engine, remembering, trial)
        with trial.faults():
            async with trio.open_nursery() as nursery:
                for _ in range(CLIENTS):
                    nursery.start_soon(clients.client)
        for model in (*clients.loaded.values(), remembering):
            model.close()
        await until(lambda: engine.memory().busy == 0)
        assert engine.memory().peak <= BUDGET


def soak(trial):
    with trial.watching_the_driver():
        trio.run(exercise, trial)
