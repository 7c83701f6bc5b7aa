"""Small Qwen3, Gemma 3 and Qwen3-MoE from `torch.onnx.export(dynamo=True)`: conversations in turn and together."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lahar
from benchmarks import exports
from benchmarks.conversations import Conversation, Native
from benchmarks.timing import check, in_turns, report

LENGTHS = 0, 1, 3, 7, 8, 12, 21, 40
"""Of the conversations as they begin. Gemma's sliding window is 8."""
VOCABULARY = 128
"""Token 0 is left out. It is Gemma's padding, whose logits are all zero."""


class Step(NamedTuple):
    """What a token for every conversation took."""

    runs: int
    memory: int
    """The bytes that it held for a while, where any copy of a cache would be."""


def begun(runner, path, lengths=LENGTHS):
    """Conversations of these lengths, each with its twin in onnxruntime."""
    random, pairs = np.random.default_rng(0), []
    for length in lengths:
        pairs.append((ours := Conversation(runner), native := Native(path, exact=True)))
        if length:
            tokens = random.integers(1, VOCABULARY, size=length).tolist()
            check("a prompt", ours.run(tokens), native.run(tokens), 1e-4)
    return pairs


def together(runner, conversations, feeds):
    futures = [runner.submit(own, state=x.state) for x, own in zip(conversations, feeds, strict=True)]
    return [future.result()["logits"] for future in futures]


def checked_step(runner, pairs, token):
    """Gives every conversation one more token, and checks the logits."""
    conversations = [ours for ours, _ in pairs]
    feeds = [x.feeds([1 + token + number]) for number, x in enumerate(conversations)]
    with tempfile.TemporaryDirectory() as folder:
        with runner.trace(path := Path(folder, "trace.json")):
            answers = together(runner, conversations, feeds)
        events = json.loads(path.read_text())["traceEvents"]
    for logits, (_, native), own in zip(answers, pairs, feeds, strict=True):
        check("a token", logits, native.run(own["input_ids"][0].tolist()), 1e-4)
    runs = sum((x["ph"], x["name"]) == ("b", "run") and "input_ids" in x["args"]["shapes"] for x in events)
    busy = [x["args"]["busy"] for x in events if x["ph"] == "C"]
    return Step(runs, max(busy, default=0) - min(busy, default=0))


def measure(device):
    for export in exports.DECODERS:
        print(f"{export}: {len(LENGTHS)} conversations of unlike lengths", flush=True)
        _compare(exports.folder(export) / "model.onnx", device)


def _compare(path, device):
    graph = lahar.load(path)
    with lahar.Runner(graph, device) as alone, alone.load(graph, max_batch=len(LENGTHS), max_delay=0.1) as batching:
        pairs = {runner: begun(runner, path) for runner in (alone, batching)}
        steps = {runner: [checked_step(runner, pairs[runner], token) for token in range(4)] for runner in pairs}

        def step(runner):
            conversations = [ours for ours, _ in pairs[runner]]
            together(runner, conversations, [x.feeds([5]) for x in conversations])

        times = in_turns({"one at a time": lambda: step(alone), "together": lambda: step(batching)}, 15)
    report("runs of the model for a token of each", steps[batching][-1].runs, at_most=1, unit="")
    for name, taken in times.items():
        report(name, len(LENGTHS) / taken, unit=" tokens a second")
    report("the gain", times["one at a time"] / times["together"])
