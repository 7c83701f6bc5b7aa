"""`lahar bench` with no model: whether a device gives right answers, and how fast it is, as a table for a report."""

import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version

from lahar._cli.bench import rates
from lahar._cli.sample_graphs import Sample, noise, sample, samples
from lahar._runner import Runner, run_observed
from lahar.graphs.errors import DeviceError, InputError, LaharError, OutOfMemoryError
from lahar.scheduler.diagnostics.check import Checker
from lahar.scheduler.diagnostics.printable import printable
from lahar.workers.vulkan import discovery

FAILED = "FAILED: "

RATES = {
    "memory bandwidth": rates.bandwidth,
    "upload and download": rates.transfer_rate,
    "latency of a tiny run": rates.latency,
    "each further dispatch": rates.dispatch_time,
    "a token, 135M, 4-bit": rates.token_time,
}


def print_report(device: str | int, memory_limit: int | None, as_json: bool) -> None:
    if device == "host":
        raise InputError(
            "with no model, this compares a Vulkan device with the host. Choose a device, or give a model."
        )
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
    with Runner(sample(lambda b, x: x, noise(1)).graph, adapter.index, memory_limit=memory_limit) as runner:
        for name, each in samples():
            for precision in precisions:
                yield f"{name}, {precision}", _outcome(partial(_check, runner, each, precision))
        for kind in rates.MATMULS:
            if kind != "fp16" or kind in precisions:
                yield f"matmul rate, {kind}", _outcome(partial(rates.matmul_rate, runner, kind))
        for name, measure in RATES.items():
            yield name, _outcome(partial(measure, runner))


def _outcome(work: Callable[[], str]) -> str:
    try:
        return work()
    except OutOfMemoryError:
        return "not tried: too little memory"
    except LaharError as error:
        return f"{FAILED}{error}"


def _check(runner: Runner, each: Sample, precision: str) -> str:
    with runner.load(each.graph, precision=precision) as loaded:
        run_observed(loaded, each.feeds, Checker)
    return "agrees with the host"
