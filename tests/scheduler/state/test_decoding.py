"""Decoders with their KV caches in states, against onnxruntime."""

from copy import copy

import numpy as np
import pytest

import lahar
from lahar.graphs.ir.sizes import product, traced_value
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.state.states import States
from tests.answers import assert_close
from tests.graphs.decoders import HEAD, KV_HEADS, VOCABULARY, Reference, grouped, spelled_out
from tests.graphs.samples import only_on

either_export = pytest.mark.parametrize("export", [grouped, spelled_out])
on_devices = only_on("vulkan", "discrete", "minimal")


def decode(runner, state, reference, *counts, seed=0, tolerance=1e-4):
    for new in counts:
        feeds = reference.feeds(new, seed)
        assert_close(runner.run(feeds, state=state), reference.run(feeds), tolerance)


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: made.append(plan(*given)) or made[-1])
    return made


@pytest.fixture
def batches(monkeypatch):
    """How many runs each successful batch held."""
    sizes, run = [], States.run

    async def counted(states, own, turns, *rest):
        outputs = await run(states, own, turns, *rest)
        sizes.append(len(turns))
        return outputs

    monkeypatch.setattr(States, "run", counted)
    return sizes


@either_export
def test_prompts_and_tokens_agree_and_so_does_the_cache(load, export):
    runner, reference = load(graph := export()), Reference(graph)
    with runner.state() as state:
        decode(runner, state, reference, 7, 1, 1, 60, 1, 1)
        assert_close(state.arrays(), reference.cache, 1e-4)
        assert state.nbytes == 4 * 71 * KV_HEADS * HEAD * 4


@on_devices
@pytest.mark.parametrize("bits", [None, 8])
def test_weights_of_other_widths(load, bits):
    runner = load(graph := grouped(1, bits))
    decode(runner, runner.state(), Reference(graph), 20, 1, 1)


@on_devices
@either_export
def test_a_long_cache(load, export):
    """The prompt's scores are too many to store, and on a GPU a token's keys are split among workgroups."""
    runner = load(graph := export(1))
    decode(runner, runner.state(), Reference(graph), 1100, 1, 1)


@only_on("vulkan", "discrete")
@either_export
def test_half_precision(load, export):
    """The smallest device has no fp16, and refuses the option."""
    runner = load(graph := export(1), precision="fp16")
    decode(runner, runner.state(), Reference(graph), 9, 1, 1, tolerance=2e-2)


@only_on("vulkan", "discrete")
@either_export
def test_a_token_takes_few_dispatches_and_copies_no_cache(load, export, plans):
    """The smallest device has four bindings, which is too few for this much fusion."""

    def token(layers, context):
        runner = load(graph := export(layers))
        decode(runner, runner.state(), Reference(graph), context, 1)
        return plans[-1].summary

    short, long, deeper = token(1, 5), token(1, 500), token(2, 5)
    assert deeper.dispatches - short.dispatches <= 6
    assert long.arena_bytes - short.arena_bytes < 500 * KV_HEADS * HEAD * 4 / 2, "half of one cached tensor"


@either_export
def test_a_batch_with_a_padded_row(load, export):
    runner, reference = load(graph := export(1)), Reference(graph, batch=2)
    prompt = reference.feeds(6)
    prompt["attention_mask"][1, slice(4, None) if export is grouped else slice(2)] = 0
    with runner.state() as state:
        got, expected = runner.run(prompt, state=state)["logits"], reference.run(prompt)["logits"]
        real = prompt["attention_mask"] == 1
        assert_close(got[real], expected[real], 1e-4)
        token = reference.feeds(1)
        token["attention_mask"][:, :6] = prompt["attention_mask"]
        assert_close(runner.run(token, state=state), reference.run(token), 1e-4)


@either_export
def test_forks_go_their_own_ways_and_cost_no_memory(load, export):
    runner, reference = load(graph := export(1)), Reference(graph)
    decode(runner, state := runner.state(), reference, 9, 1)
    before = runner.memory().used
    forks = [(state.fork(), copy(reference)) for _ in range(3)]
    assert forks[0][0].nbytes == state.nbytes
    assert runner.memory().used == before
    state.close()
    for _ in range(2):
        for seed, (fork, own) in enumerate(forks):
            decode(runner, fork, own, 1, seed=seed)


@either_export
def test_arrays_start_another_state_and_a_reset_goes_back_to_them(load, export):
    runner, reference = load(graph := export(1)), Reference(graph)
    decode(runner, state := runner.state(), reference, 5)
    restored = runner.state(initial=state.arrays())
    for _ in range(2):
        decode(runner, restored, copy(reference), 1, 1)
        restored.reset()
    state.reset()
    decode(runner, state, Reference(graph), 3, 1)


@on_devices
@either_export
def test_conversations_of_unlike_lengths_share_batches(load, export, batches):
    runner = load(graph := export(), max_batch=4, max_delay=0.3)
    talks = [(runner.state(), Reference(graph)) for _ in range(4)]
    for length, (state, reference) in zip((3, 70, 11, 2), talks, strict=True):
        decode(runner, state, reference, length, seed=length)
    batches.clear()
    for company in (talks, talks, talks[1:]):
        feeds = [reference.feeds(1) for _, reference in company]
        futures = [runner.submit(own, state=state) for own, (state, _) in zip(feeds, company, strict=True)]
        for future, own, (_, reference) in zip(futures, feeds, company, strict=True):
            assert_close(future.result(), reference.run(own), 1e-4)
    assert batches == [4, 4, 3]
    for state, reference in talks:
        assert_close(state.arrays(), reference.cache, 1e-4)


@on_devices
@either_export
def test_one_conversations_fault_or_nan_stays_its_own(load, export):
    runner, reference = load(graph := export(1), max_batch=3, max_delay=0.3), Reference(graph)
    reference.run(reference.feeds(4))
    poisoned = {name: np.full((1, KV_HEADS, 9, HEAD), np.nan, np.float32) for name in reference.cache}
    good, bad, sick = (runner.state(initial=x) for x in (reference.cache, reference.cache, poisoned))
    feeds = reference.feeds(1)
    futures = [
        runner.submit(feeds | {"attention_mask": np.ones((1, 10), np.int64)}, state=sick),
        runner.submit(feeds | {"input_ids": np.array([[VOCABULARY]])}, state=bad),
        runner.submit(feeds, state=good),
    ]
    with pytest.raises(lahar.InputError, match="out of range"):
        futures[1].result()
    assert_close(futures[2].result(), copy(reference).run(feeds), 1e-4)
    decode(runner, bad, reference, 1)


@on_devices
@either_export
def test_only_the_last_positions_logits_are_computed_if_only_they_are_kept(load, export, plans):
    graph, b = export(1), lahar.GraphBuilder()
    outputs = b.call(graph, {name: b.input(name, *kind) for name, kind in graph.inputs.items()})
    runner, reference = load(b.build(outputs | {"logits": b.Gather(outputs["logits"], -1, axis=1)})), Reference(graph)
    with runner.state() as state:
        for new in (40, 1):
            feeds = reference.feeds(new)
            assert_close(runner.run(feeds, state=state)["logits"], reference.run(feeds)["logits"][:, -1], 1e-4)
            if new > 1:
                (head,) = (x for step in plans[-1].steps for x in step.matmuls if x.shape[-1] == VOCABULARY)
                assert traced_value(product(head.shape)) == VOCABULARY


@on_devices
@either_export
@pytest.mark.parametrize("last_only", [False, True])
def test_a_long_prompt_stores_neither_scores_nor_a_mask(load, export, last_only, plans):
    graph, b, length = export(2), lahar.GraphBuilder(), 1100
    outputs = b.call(graph, {name: b.input(name, *kind) for name, kind in graph.inputs.items()})
    runner = load(b.build(outputs | {"logits": b.Gather(outputs["logits"], -1, axis=1)}) if last_only else graph)
    feeds = (reference := Reference(graph)).feeds(length)
    expected = reference.run(feeds)["logits"]
    with runner.state() as state:
        assert_close(runner.run(feeds, state=state)["logits"], expected[:, -1] if last_only else expected, 1e-4)
    if load.kind != "minimal":  # Its four bindings leave attention no room for what a mask is made of.
        assert max(traced_value(x.count) for step in plans[-1].steps for x in step.results) < length**2


@on_devices
def test_one_plan_serves_while_the_pools_double(load, plans):
    runner = load(graph := grouped(layers=1))
    for state in [runner.state() for _ in range(13)]:
        decode(runner, state, Reference(graph), 20, 1)
    assert len(plans) == 2, "one for the prompts, and one for the tokens"


def test_pools_go_on_growing_past_what_a_kernel_can_bind(limit):
    limit(binding_bytes=100 * KV_HEADS * HEAD * 4)
    with lahar.Runner(graph := grouped(layers=1), "vulkan") as runner:
        decode(runner, runner.state(), Reference(graph), 62, 1, 1, 1, 1, 62, 1)
