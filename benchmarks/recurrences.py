"""Linear attention at the sizes of Qwen3.5, and LSTMs and GRUs of 500 steps, beside onnxruntime's CPU path.

Times are of warm runs, upload and readback included.
"""

import itertools
from unittest.mock import patch

import numpy as np

import lahar
from benchmarks.operator_cases import Fed, layer, normal, uniform, weights
from benchmarks.peers import cpu_session
from benchmarks.timing import check, in_turns, report
from lahar.scheduler.programs import building

KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 16, 32, 128
STEPS, FEW_DISPATCHES = 500, 20


def linear_attention(tokens, free=False):
    keys = normal(1, tokens, KEY_HEADS, HEAD_SIZE).array
    keys = (keys / np.linalg.norm(keys, axis=3, keepdims=True)).reshape(1, tokens, -1)
    model, feeds = layer(
        "LinearAttention",
        normal(1, tokens, KEY_HEADS * HEAD_SIZE),
        Fed(keys),
        normal(1, tokens, VALUE_HEADS * HEAD_SIZE),
        normal(1, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE),
        uniform(1, tokens, VALUE_HEADS, low=-0.2, high=0),
        uniform(1, tokens, VALUE_HEADS),
        q_num_heads=KEY_HEADS,
        kv_num_heads=VALUE_HEADS,
        outputs=2,
        domain="com.microsoft",
    )
    for axes in (x.type.tensor_type.shape.dim for x in model.graph.input):
        if free and len(axes) == 3:
            axes[1].dim_param = "tokens"
    return model, feeds


def recurrent(op, hidden, batch, direction="forward", steps=STEPS, **attributes):
    """Its input is as wide as its state."""
    ways, rows = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    parameters = weights(ways, rows, hidden), weights(rows, ways, hidden).swapaxes(0, 1), weights(ways, 2 * rows)
    return layer(op, normal(steps, batch, hidden), *parameters, hidden_size=hidden, direction=direction, **attributes)


def race(name, model, feeds, device):
    """Lahar's time over onnxruntime's, and its dispatches."""
    session = cpu_session(model.SerializeToString())
    with lahar.Runner(lahar.load(model), device) as runner:
        for answer, expected in zip(runner.run(feeds).values(), session.run(None, feeds), strict=True):
            check(name, answer, expected)
        times = in_turns({"Lahar": lambda: runner.run(feeds), "peer": lambda: session.run(None, feeds)}, rounds=9)
        return times["Lahar"] / times["peer"], runner.plan(feeds).dispatches


def traces_and_recordings(lengths, device):
    """How many of each it takes to run prompts of these lengths, once a first prompt has shown that lengths vary."""
    model, feeds = linear_attention(max(lengths), free=True)
    with lahar.Runner(lahar.load(model), device) as runner:
        prompts = ({name: x[:, :n] if x.ndim == 3 else x for name, x in feeds.items()} for n in (7, *lengths))
        runner.run(next(prompts))
        recordings = runner._thread.engine._devices[0].backend._recordings
        before = set(recordings)
        with patch.object(building, "trace", wraps=building.trace) as traces:
            for prompt in prompts:
                runner.run(prompt)
        return traces.call_count, len(recordings.keys() - before)


def measure(device):
    print(f"Linear attention with {VALUE_HEADS} heads of {HEAD_SIZE} × {HEAD_SIZE}")
    for name, tokens in ("a token", 1), ("a prompt of 2,048", 2048):
        ratio, dispatches = race(name, *linear_attention(tokens), device)
        report(f"{name}, over onnxruntime", ratio)
        report(f"{name}, dispatches", dispatches, at_most=1 if tokens == 1 else None, unit="")
    traces, recordings = traces_and_recordings(range(110, 129), device)
    report("all lengths from 110 to 128, new traces", traces, at_most=0, unit="")
    report("all lengths from 110 to 128, recordings", recordings, at_most=1, unit="")

    print(f"Recurrent layers of {STEPS} steps, over onnxruntime")
    kinds = {"LSTM": {}, "GRU": {}, "GRU, as PyTorch's": {"linear_before_reset": 1}}
    cases = [(kind, *sizes, "forward") for kind in kinds for sizes in itertools.product((128, 256), (1, 8))]
    most = 0
    for kind, hidden, batch, direction in [*cases, ("LSTM", 128, 1, "bidirectional"), ("GRU", 256, 8, "bidirectional")]:
        name = f"{kind}, hidden {hidden}, batch {batch}, {direction}".removesuffix(", forward")
        ratio, dispatches = race(name, *recurrent(kind.split(",")[0], hidden, batch, direction, **kinds[kind]), device)
        report(name, ratio, at_most=2)
        most = max(most, dispatches)
    report("the most dispatches of any", most, at_most=FEW_DISPATCHES, unit="")
