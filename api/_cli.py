"""The command line."""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

from lahar._bench import batches, made_up_feeds, measure
from lahar._npz import read_feeds, write_outputs
from lahar._runner import Runner
from lahar._terminal import Device, Inputs, Json, MemoryLimit, ModelArgument, Precision, progress, report
from lahar.graphs.errors import LaharError
from lahar.graphs.lahar_file import save
from lahar.graphs.loading import load
from lahar.workers import discovery

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Runs neural networks on any GPU, through Vulkan.")


@app.command()
def devices(as_json: Json = False) -> None:
    """List the Vulkan devices, best first."""
    with discovery.instance() as instance:
        found = discovery.adapters(instance)
    rows = [
        {
            "index": x.index,
            "name": x.name,
            "kind": x.kind,
            "driver": x.driver,
            "memory_bytes": x.memory_bytes,
            "queues": sum(x.queue_families.values()),
        }
        for x in found
    ]
    report(rows, as_json)


@app.command()
def run(
    model: ModelArgument,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The .npz file to write.")] = None,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Run a model once."""
    with progress("Loading"):
        graph = load(model)
    feeds = read_feeds(inputs or [], list(graph.inputs))
    start = time.perf_counter()
    with progress("Running"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        outputs = runner.run(feeds)
    seconds = time.perf_counter() - start
    if output:
        write_outputs(output, outputs)
    rows = [{"output": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in outputs.items()]
    if as_json:
        print(json.dumps({"device": runner.device, "seconds": seconds, "outputs": rows}))
    else:
        report(rows, as_json=False)
        print(f"Compiled and ran on {runner.device} in {seconds:.2f} s.")


@app.command()
def convert(
    model: ModelArgument,
    destination: Annotated[Path | None, typer.Argument(help="By default, the model's name with .lahar.")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The destination, as an option.")] = None,
) -> None:
    """Save a model as a .lahar file."""
    with progress("Converting"):
        graph = load(model)
        save(graph, path := output or destination or Path(f"{Path(model).stem}.lahar"))
    print(f"Wrote {path}, {path.stat().st_size:,} bytes.")


@app.command()
def bench(
    model: ModelArgument,
    inputs: Inputs = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="A batch size to try; repeat it for several.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to run each batch size.")] = 2.0,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Measure a model's latency, throughput and peak memory."""
    with progress("Loading"):
        graph = load(model)
    feeds = read_feeds(inputs, list(graph.inputs)) if inputs else made_up_feeds(graph)
    with progress("Measuring"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        rows = [measure(runner, each, seconds) for each in batches(graph, feeds, batch)]
    if as_json:
        print(json.dumps({"device": runner.device, "batches": rows}))
    else:
        report(rows, as_json=False)
        print(f"Measured on {runner.device}, upload and readback included.")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except LaharError as error:
        sys.exit(f"{type(error).__name__}: {error}")
