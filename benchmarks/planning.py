"""How tightly arenas are packed, and what an unseen shape costs."""

import statistics
from functools import partial
from importlib.util import find_spec

import numpy as np

import lahar
from benchmarks import gpt2, models
from benchmarks.timing import report, seconds
from examples.generate_text import decoder


def real_models():
    """Each model that can be had, with the feeds to plan for."""
    for name in ("resnet18", "resnet50", "minilm", "minilm-int8", "detector", "piper"):
        if name in ("minilm-int8", "detector", "piper") and not models.source_of(name):
            print(f"  {name} is left out: its file cannot be had")
            continue
        batches = (1,) if name == "piper" else (1, 8)  # Planning Piper runs it.
        yield name, lahar.load(models.model(name)), {f"batch {n}": models.feeds(name, n) for n in batches}
    if find_spec("silero_vad"):
        feeds = {"input": np.zeros((1, 576), "f4"), "state": np.zeros((2, 1, 128), "f4"), "sr": np.array(16000)}
        yield "silero", lahar.load(models.from_package("silero-vad", "silero_vad.onnx")), {"batch 1": feeds}
    graph = decoder(gpt2.weights())
    steps = {f"after {n} tokens": dict.fromkeys(graph.inputs, (2, 12, n, 64)) | {"tokens": (1,)} for n in (6, 1000)}
    yield "distilgpt2", graph, steps


def measure(device):
    print("arena over the most that is alive at once (the arena, of what it would be with no reuse)")
    for name, graph, cases in real_models():
        with lahar.Runner(graph, device) as runner:
            for case, feeds in cases.items():
                plan = runner.plan(feeds)
                what = f"{name}, {case} ({plan.arena_bytes >> 10:,} of {plan.unshared_bytes >> 10:,} KiB)"
                report(what, plan.arena_bytes / plan.peak_live_bytes, at_most=1.05)

    print("an unseen MiniLM length")
    with lahar.Runner(lahar.load(models.model("minilm")), device) as runner:
        warm = partial(runner.run, models.feeds("minilm"))
        warm()
        shapes = [models.feeds("minilm", length=length) for length in range(100, 127)]
        plans, runs = zip(*[(seconds(partial(runner.plan, feeds)), seconds(warm)) for feeds in shapes], strict=True)
    report("planning", statistics.median(plans) * 1e3, unit=" ms")
    report("planning over a warm run of 128 tokens", statistics.median(plans) / statistics.median(runs), at_most=0.2)
