"""Fifty conversations under a tight budget, with forks, resets, truncations, cancellations and closes.

Each answer is checked against the same tokens run alone, in onnxruntime.
"""

import math
import random
from copy import copy

import trio

import lahar
from tests.answers import assert_close, until
from tests.graphs.decoders import Reference, grouped, spelled_out

STATES, BUDGET = 50, 1 << 20


class Clients:
    def __init__(self, models, trial):
        self.models, self.trial, self.random, self.counts = models, trial, random.Random(0), trial.counts
        self.talks = [self.fresh() for _ in range(STATES)]
        self.running = set()

    def fresh(self):
        model = self.random.choice(self.models)
        return model, model.state(), Reference(model.graph)

    async def client(self, place):
        """It alone changes the conversation at its place."""
        while not self.trial.is_over:
            model, state, reference = self.talks[place]
            match act := self.random.choices(
                ["run", "fork", "reset", "close", "read", "truncate"], [60, 3, 1, 1, 1, 2]
            )[0]:
                case "run":
                    await self.run(place)
                case "fork":
                    model, source, reference = self.talks[self.random.choice(self.idle())]
                    self.talks[place] = model, source.fork(), copy(reference)
                    state.close()
                case "reset":
                    self.reset(place)
                case "close":
                    state.close()
                    self.talks[place] = self.fresh()
                case "truncate":
                    assert state.length == reference.length
                    state.truncate(length := self.random.randint(0, reference.length))
                    reference.truncate(length)
                case "read" if reference.length:
                    try:
                        assert_close(await state.arrays(), reference.cache, 1e-3)
                    except lahar.OutOfMemoryError:
                        act = "refused"
            self.counts[act] += 1

    def idle(self):
        return [place for place in range(STATES) if place not in self.running]

    def reset(self, place):
        model, state, _ = self.talks[place]
        state.reset()
        self.talks[place] = model, state, Reference(model.graph)

    async def run(self, place):
        model, state, reference = self.talks[place]
        feeds = reference.feeds(self.random.choice([1] * 6 + [3, 40]), place)
        patience = 10 ** self.random.uniform(-4, 0) if self.random.random() < 0.15 else math.inf
        self.running.add(place)
        try:
            with trio.fail_after(300), trio.move_on_after(patience) as scope:
                assert_close(await model.run(feeds, state=state), reference.run(feeds), 1e-3)
                self.trial.count("right")
            self.counts["cancelled"] += scope.cancelled_caught
        except lahar.OutOfMemoryError:
            self.counts["refused"] += 1
            if self.random.random() < 0.3:  # Otherwise it goes on, to show that nothing was lost.
                self.reset(place)
        self.running.remove(place)


async def exercise(trial, budget):
    async with lahar.open_engine("vulkan", workers=3, memory_limit=budget) as engine:
        models = [await engine.load(export(1), max_batch=8) for export in (grouped, spelled_out)]
        clients = Clients(models, trial)
        with trial.faults():
            async with trio.open_nursery() as nursery:
                for place in range(STATES):
                    nursery.start_soon(clients.client, place)
        for thing in (*(state for _, state, _ in clients.talks), *models):
            thing.close()
        await until(lambda: engine.memory().busy == 0)
        assert engine.memory().peak <= budget


def soak(trial, budget=BUDGET):
    with trial.watching_the_driver():
        trio.run(exercise, trial, budget)
