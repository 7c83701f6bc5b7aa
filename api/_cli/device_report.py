"""`lahar bench --report`: whether a device gives right answers, and how fast it is, in a table for a bug report."""

import json
import platform
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version

from lahar._cli.sample_graphs import Sample, matmul, noise, sample, samples
from lahar._runner import Runner, observed
from lahar.graphs.errors import DeviceError, LaharError, OutOfMemoryError
from lahar.scheduler.diagnostics.check import Checker
from lahar.scheduler.diagnostics.text import printable
from lahar.workers.vulkan import discovery

FAILED = "FAILED: "

LONG_ENOUGH = 0.015
"""Work is doubled until it takes so many seconds, so that a fast device is filled and a slow one is soon done."""


def print_report(device: str | int, memory_limit: int | None, as_json: bool) -> None:
    rows: dict[str, str] = {}
    for name, outcome in _rows(device, memory_limit):
        if not as_json:
            print(f"| {name:<22} | {printable(outcome)} |", *["|---|---|"] * (not rows), sep="\n", flush=True)
        rows[name] = outcome
    if as_json:
        print(json.dumps(rows))
    if failed := [name for name, outcome in rows.items() if outcome.startswith(FAILED)]:
        raise DeviceError(f"{len(failed)} of these failed: {'; '.join(failed)}")


def _rows(device: str | int, memory_limit: int | None) -> Iterator[tuple[str, str]]:
    """Each row as soon as it is known, since a driver that crashes takes the process with it."""
    with discovery.instance() as instance:
        adapter = discovery.choose(discovery.adapters(instance), device)
    target = adapter.target
    yield "Lahar", f"{version('lahar')}, Python {platform.python_version()}, {platform.platform()}"
    yield "device", f"{adapter.name} ({adapter.kind}), {adapter.memory_bytes >> 20:,} MiB"
    yield "driver", adapter.driver
    yield "subgroup, cores", f"{target.subgroup}, {target.cores}"
    yield "cooperative matrices", "×".join(map(str, target.matrices or ["none"]))
    yield "8-bit dot products", "yes" if target.dot_products else "no"

    precisions = ["fp32", "fp16"] if "float16" in target.widths else ["fp32"]
    tiny = sample(lambda b, x: x + 1, noise(1, 16))
    with Runner(tiny.graph, adapter.index, memory_limit=memory_limit) as runner:
        for name, each in samples():
            for precision in precisions:
                yield f"{name}, {precision}", _outcome(partial(_check, runner, each, precision))
        for precision in precisions:
            yield f"matmul rate, {precision}", _outcome(partial(_matmul_rate, runner, precision))
        yield "memory bandwidth", _outcome(partial(_bandwidth, runner))
        yield "upload and download", _outcome(partial(_transfer_rate, runner))
        yield (
            "latency of a tiny run",
            _outcome(lambda: f"{_median(partial(runner.run, tiny.feeds), 200) * 1e6:,.0f} µs"),
        )


def _outcome(work: Callable[[], str]) -> str:
    try:
        return work()
    except OutOfMemoryError:
        return "not tried: too little memory"
    except LaharError as error:
        return f"{FAILED}{error}"


def _check(runner: Runner, each: Sample, precision: str) -> str:
    with runner.load(each.graph, precision=precision) as loaded:
        observed(loaded, each.feeds, Checker)
    return "agrees with the host"


def _matmul_rate(runner: Runner, precision: str) -> str:
    for size in (512, 1024, 2048, 4096):
        if (seconds := _device_seconds(runner, matmul(size, size), precision)) > LONG_ENOUGH:
            break
    return f"{2 * size**3 / seconds / 1e9:,.1f} GFLOP/s at {size}³"


def _bandwidth(runner: Runner) -> str:
    for mebibytes in (32, 64, 128, 256):
        each = sample(lambda b, x: x + 1, noise(mebibytes * 256, 1024))
        if (seconds := _device_seconds(runner, each, "fp32")) > LONG_ENOUGH:
            break
    return f"{(2 * mebibytes << 20) / seconds / 1e9:,.1f} GB/s over {mebibytes} MiB"


def _transfer_rate(runner: Runner) -> str:
    array = noise(4 << 20)
    with runner.upload(array) as tensor:
        seconds = [_median(lambda: runner.upload(array).close(), 5), _median(partial(runner.download, tensor), 5)]
    return " and ".join(f"{array.nbytes / each / 1e9:,.1f}" for each in seconds) + " GB/s"


def _device_seconds(runner: Runner, each: Sample, precision: str) -> float:
    """Of the longest step, which leaves out the conversion of a feed to fp16."""
    with runner.load(each.graph, precision=precision) as loaded:
        return statistics.median(max(step.seconds for step in loaded.profile(each.feeds).steps) for _ in range(3))


def _median(work: Callable[[], object], times: int) -> float:
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=times))
