"""How fast a device is. Each function measures one thing, checks the answer that it timed, and gives a row's text."""

import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from lahar._cli.bench import decoder
from lahar._cli.sample_graphs import Sample, eight_bits, four_bits, matmul, noise, sample
from lahar._runner import Runner
from lahar.graphs.errors import DeviceError
from lahar.graphs.ir.dtypes import Array

LONG_ENOUGH = 0.015
"""Work is doubled until it takes so many seconds, so that a fast device is filled and a slow one is soon done."""

SIDES, MEBIBYTES = (512, 1024, 2048, 4096), (32, 64, 128, 256)
CHECKED_ROWS, DISPATCHES = 61, 200

MATMULS: dict[str, tuple[Callable[[int, int], Sample], float]] = {
    # The graph, and the error that its precision allows as a share of the largest result.
    "fp32": (matmul, 1e-4),
    "fp16": (partial(matmul, dtype=np.float16), 4e-3),
    "int8": (eight_bits, 0),
    "4-bit": (partial(four_bits, accuracy_level=4), 2e-2),
}
TOKEN_TOLERANCE = 5e-2
"""Each of a token's matmuls may round its input to 8 bits."""


def matmul_rate(runner: Runner, kind: str) -> str:
    make, tolerance = MATMULS[kind]
    precision = "fp16" if kind == "fp16" else "fp32"
    side, seconds = _filling(runner, lambda side: make(side, side), SIDES, tolerance, precision)
    return f"{2 * side**3 / seconds / 1e9:,.1f} {'GOP' if kind == 'int8' else 'GFLOP'}/s at {side}³"


def bandwidth(runner: Runner) -> str:
    size, seconds = _filling(runner, lambda size: sample(lambda b, x: x + 1, noise(size * 256, 1024)), MEBIBYTES, 0)
    return f"{(2 * size << 20) / seconds / 1e9:,.1f} GB/s over {size} MiB"


def transfer_rate(runner: Runner) -> str:
    array = noise(4 << 20)
    with runner.upload(array) as tensor:
        _compare(runner.download(tensor), array, 0)
        seconds = [_median(lambda: runner.upload(array).close(), 5), _median(partial(runner.download, tensor), 5)]
    return " and ".join(f"{array.nbytes / each / 1e9:,.1f}" for each in seconds) + " GB/s"


def token_time(runner: Runner) -> str:
    """From the caller's side, with the cache in a state. The first tokens make the plans, and are not counted."""
    (graph, cache), times = decoder.random_decoder(), []
    with Runner(graph, "host") as host:
        expected = host.run(decoder.token_at(decoder.CONTEXT) | cache)["y"]
    with runner.load(graph) as loaded, loaded.state(initial=cache) as state:
        _compare(loaded.run(decoder.token_at(decoder.CONTEXT), state=state)["y"], expected, TOKEN_TOLERANCE)
        for feeds in map(decoder.token_at, range(decoder.CONTEXT + 1, decoder.POSITIONS)):
            start = time.perf_counter()
            loaded.run(feeds, state=state)
            times.append(time.perf_counter() - start)
            if len(times) > 4 and sum(times[2:]) > 64 * LONG_ENOUGH:
                break
    seconds = statistics.median(times[2:])
    return f"{seconds * 1e3:,.2f} ms, or {1 / seconds:,.1f} a second"


def latency(runner: Runner) -> str:
    return f"{_run_seconds(runner, 1)[0] * 1e6:,.0f} µs"


def dispatch_time(runner: Runner) -> str:
    """What one more tiny dispatch and its barrier add to a run."""
    (short, few), (long, many) = _run_seconds(runner, 1), _run_seconds(runner, 1 + DISPATCHES)
    return f"{(long - short) / (many - few) * 1e6:,.1f} µs"


def _run_seconds(runner: Runner, length: int) -> tuple[float, int]:
    """The time of a chain of tiny matmuls, each of which rotates a row by one place, and its count of dispatches."""
    shift, row = np.roll(np.eye(16, dtype=np.float32), 1, axis=1), noise(1, 16)
    graph, feeds = sample(lambda b, x: reduce(b.MatMul, [shift] * length, x), row)
    with runner.load(graph) as loaded:
        _compare(loaded.run(feeds)["y"], np.roll(row, length), 0)
        return _median(partial(loaded.run, feeds), max(200 // length, 20)), loaded.plan(feeds).dispatches


def _filling(
    runner: Runner, make: Callable[[int], Sample], sizes: tuple[int, ...], tolerance: float, precision: str = "fp32"
) -> tuple[int, float]:
    """The first size whose steps take long enough, and their time. The host computes some of its rows."""
    for size in sizes:
        graph, feeds = make(size)
        with runner.load(graph, precision=precision) as loaded:
            seconds = statistics.median(loaded.profile(feeds).seconds for _ in range(3))
            if seconds > LONG_ENOUGH or size == sizes[-1]:
                got = loaded.run(feeds)["y"]
                break
    rows = np.linspace(0, len(got) - 1, CHECKED_ROWS, dtype=int)
    with Runner(graph, "host") as host:
        _compare(got[rows], host.run({name: x[rows] for name, x in feeds.items()})["y"], tolerance)
    return size, seconds


def _compare(got: Array, expected: Array, tolerance: float) -> None:
    error = abs(got.astype(float) - expected).max() / abs(expected.astype(float)).max()
    if not error <= tolerance:  # It may be NaN.
        raise DeviceError(f"the answer differs from the host's by {error:.2g} of its largest value")


def _median(work: Callable[[], object], times: int) -> float:
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=times))
