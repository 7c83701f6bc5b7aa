"""What stages, other states and other requests cost a run. Each figure is a ratio of two cases that take turns."""

import json
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx

import lahar
from benchmarks.drafting import Draft
from benchmarks.timing import check, in_turns, report, seconds

WIDTH = 256


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def repeated(work, times=20):
    return lambda: [work() for _ in range(times)]


def measure(device):
    for title, part in {
        "100 small layers behind a Slice": fed_slice,
        "a decoder with one If on computed data": branching,
        "a graph that draws random numbers": drawing,
        "tokens beside a long prompt": prompt_beside_tokens,
        "1,000 idle states of 2,048 rows": idle_states,
    }.items():
        print(title, flush=True)
        part(device)


def fed_slice(device):
    table = normal(64, 8)

    def graph(fed):
        b = lahar.GraphBuilder()
        at = b.input("at", "int64", (1,))
        x = b.input("x", "float32", (1, 8)) + (b.Slice(table, at, at + 1) if fed else b.Slice(table, [3], [4]))
        for _ in range(100):
            x = b.Tanh(x)
        return b.build({"y": x})

    with lahar.Runner(graph(True), device) as fed, fed.load(graph(False)) as constant:
        feeds = cycle([{"at": np.array([at]), "x": np.zeros((1, 8), np.float32)} for at in range(64)])
        runs = {name: lambda x=x: x.run(next(feeds))["y"] for name, x in {"fed": fed, "constant": constant}.items()}
        for at in range(64):
            expected = table[at]
            for _ in range(100):
                expected = np.tanh(expected)
            check("a fed Slice", runs["fed"](), expected)
        times = in_turns({name: repeated(run) for name, run in runs.items()}, 31)
    report("a constant start", times["constant"] / 20 * 1e6, unit=" µs")
    report("a fed start, over that", times["fed"] / times["constant"], at_most=2)


def branching_decoder():
    """Appends `x` to its cache, and gives the first row of that plus or minus `x`, by the sign of the sum of `x`."""
    d = Draft()
    x, past = d.input("x", "float32", ("new", WIDTH)), d.input("past", "float32", ("length", WIDTH))
    present = d.Concat(past, x, axis=0)
    branches = {
        key: onnx.helper.make_graph([onnx.helper.make_node(op, [x], [key])], key, [], [onnx.ValueInfoProto(name=key)])
        for key, op in {"then_branch": "Identity", "else_branch": "Neg"}.items()
    }
    chosen = d.If(d.Greater(d.ReduceSum(x, keepdims=0), 0.0), **branches)
    return lahar.load(d.model(y=d.Add(chosen, d.Gather(present, [0])), present=present))


@contextmanager
def counting_runs(runner):
    """Gives a list that has, afterwards, an entry for each batch that ran inside the block."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        with runner.trace(path := Path(folder, "trace.json")):
            yield runs
        events = json.loads(path.read_text(encoding="utf-8"))
    runs += [x for x in events["traceEvents"] if x["name"] == "run" and x["ph"] != "e"]


def branching(device):
    token = {"x": np.ones((1, WIDTH), np.float32)}
    with lahar.Runner(graph := branching_decoder(), device) as runner:
        states = {rows: runner.state(initial={"past": normal(rows, WIDTH)}) for rows in (16, 16_000)}
        tokens = {rows: partial(runner.run, token, state=state) for rows, state in states.items()}
        for run in tokens.values():
            for _ in range(10):
                check("a token", run()["y"], 1 + normal(1, WIDTH))
        times = in_turns({rows: repeated(run, 5) for rows, run in tokens.items()}, 31)
        report("a token after 16 rows", times[16] / 5 * 1e6, unit=" µs")
        report("a token after 16,000 rows, over that", times[16_000] / times[16], at_most=1.3)

        with runner.load(graph, max_batch=4, max_delay=0.2) as batching:
            states = [batching.state(initial={"past": normal(5 + 7 * n, WIDTH)}) for n in range(4)]
            for _ in range(3):
                with counting_runs(batching) as runs:
                    for future in [batching.submit(token, state=state) for state in states]:
                        check("a batch", future.result()["y"], 1 + normal(1, WIDTH))
            report("runs for a token of each of four conversations", len(runs), at_most=1, unit="")


def drawing(device):
    b = lahar.GraphBuilder()
    x = b.input("x", "float32", ("batch", WIDTH))
    graph, feeds = b.build({"y": x + b.RandomNormalLike(x, seed=1.0)}), {"x": np.zeros((1, WIDTH), np.float32)}
    with lahar.Runner(graph, device) as alone, alone.load(graph, max_batch=8, max_delay=0.2) as batching:
        for _ in range(3):
            with counting_runs(batching) as runs:
                together = [future.result()["y"] for future in [batching.submit(feeds) for _ in range(8)]]
            check("batched draws", np.stack(together), np.stack([alone.run(feeds)["y"] for _ in range(8)]), 1e-6)
    report("runs for eight requests, with the draws that each has alone", len(runs), at_most=1, unit="")


def prompt_beside_tokens(device, layers=12, width=1024, length=2048):
    b = lahar.GraphBuilder()
    x = b.input("x", "float32", ("new", width))
    for layer in range(layers):
        x = b.Tanh(x @ (normal(width, width, seed=layer) / width**0.5))
    present = b.Concat(b.input("past", "float32", ("length", width)), x, axis=0)
    token, prompt = ({"x": normal(rows, width)} for rows in (1, length))
    with lahar.Runner(b.build({"present": present, "y": b.Gather(present, -1)}), device, max_batch=4) as runner:
        talking, waits, wholes = runner.state(), [], []
        for _ in range(4):
            with runner.state() as reading:
                start, own = time.perf_counter(), []
                (thread := threading.Thread(target=partial(runner.run, prompt, state=reading))).start()
                while thread.is_alive():
                    own.append(seconds(partial(runner.run, token, state=talking)))
                wholes.append(time.perf_counter() - start)
                waits.append(max(own))
    whole, wait = statistics.median(wholes[1:]), statistics.median(waits[1:])
    report(f"a prompt of {length:,} rows, with tokens beside it", whole * 1e3, unit=" ms")
    report("the longest that a token takes meanwhile", wait * 1e3, unit=" ms")
    report("that over the prompt's time", wait / whole, at_most=0.25)


def idle_states(device):
    b = lahar.GraphBuilder()
    present = b.Concat(b.input("past", "float32", ("length", 4)), b.input("x", "float32", ("new", 4)), axis=0)
    graph, token = b.build({"present": present, "y": b.ReduceSum(present, [0])}), {"x": np.ones((1, 4), np.float32)}

    def filled(runner):
        runner.run({"x": np.ones((2048, 4), np.float32)}, state=(state := runner.state()))
        return state

    def fork(runner, state):
        for other in [state.fork() for _ in range(20)]:
            other.close()
        runner.memory()  # It waits until the engine has done all that.

    def close(runner, states):
        for state in states:
            state.close()
        runner.run(token, state=own[runner])

    with ExitStack() as stack:
        runners = {count: stack.enter_context(lahar.Runner(graph, device)) for count in (1, 250, 1000)}
        idle = {count: [filled(runner) for _ in range(count)] for count, runner in runners.items()}
        own = {runner: filled(runner) for runner in runners.values()}
        for what, work in {
            "a token": lambda runner, state: repeated(partial(runner.run, token, state=state))(),
            "a fork": fork,
        }.items():
            times = in_turns({count: partial(work, runners[count], own[runners[count]]) for count in (1, 1000)}, 31)
            report(f"{what} beside one", times[1] / 20 * 1e6, unit=" µs")
            report(f"{what} beside 1,000, over that", times[1000] / times[1], at_most=1.3)
        times = {count: seconds(partial(close, runners[count], idle[count][1:])) for count in (250, 1000)}
        check("a state after the closing", runners[1000].run(token, state=own[runners[1000]])["y"], np.full(4, 2670.0))
    report("closing 999, and a token", times[1000] * 1e3, unit=" ms")
    report("that over closing 249 of 250", times[1000] / times[250], at_most=6)
