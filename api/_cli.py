"""The command line."""

import json
import os
import signal
import sys
import threading
import time
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from lahar import _inspect, _profile
from lahar._bench import batches, measure
from lahar._drawing import draw
from lahar._made_up import made_up_feeds, made_up_shapes
from lahar._npz import read_feeds, write_outputs
from lahar._runner import Runner
from lahar._serve import serve
from lahar._terminal import Device, Inputs, Json, MemoryLimit, ModelArgument, Precision, Shapes, progress, report
from lahar.graphs.errors import GraphError, InputError, LaharError, OutOfMemoryError, UnsupportedError
from lahar.graphs.graph import Graph
from lahar.graphs.lahar_file import save
from lahar.graphs.loading import load
from lahar.graphs.primitives import Array
from lahar.scheduler.checking import Checker
from lahar.scheduler.profiling.text import printable
from lahar.scheduler.tuner import Tuner
from lahar.workers import discovery

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Runs neural networks on any GPU, through Vulkan.")


@app.callback(invoke_without_command=True)
def options(show: Annotated[bool, typer.Option("--version", help="Print Lahar's version.")] = False) -> None:
    if show:
        print(version("lahar"))
        raise typer.Exit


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
            "fp16": "float16" in x.target.widths,
        }
        for x in found
    ]
    report(rows, as_json)


@app.command()
def run(
    model: ModelArgument,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The .npz file to write.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare every step with the host's evaluation.")] = False,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Run a model once."""
    if output and output.suffix.lower() == ".npy":
        raise InputError(f"outputs are written by name, in an .npz file. Try -o {output.with_suffix('.npz')}")
    with progress("Loading"):
        graph = load(model)
    if graph.inputs and not inputs:
        raise InputError(f"give the inputs {list(graph.inputs)} with -i FILE.npz, or each with -i NAME=FILE.npy")
    feeds = read_feeds(inputs or [], list(graph.inputs))
    start = time.perf_counter()
    with progress("Running"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        if check:
            outputs, checker = runner._thread.wait(partial(runner._model._examine, feeds, Checker))
        else:
            outputs = runner.run(feeds)
    seconds = time.perf_counter() - start
    if output:
        write_outputs(output, outputs)
    rows = [{"output": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in outputs.items()]
    if as_json:
        summary = {"device": runner.device, "seconds": seconds, "outputs": rows}
        print(json.dumps(summary | {"steps_checked": checker.steps} if check else summary))
    else:
        report(rows, as_json=False)
        print(f"Compiled and ran on {runner.device} in {seconds:.2f} s.")
        if check:
            print(f"All {checker.steps:,} steps agree with the host.")


@app.command()
def convert(
    model: ModelArgument,
    destination: Annotated[Path | None, typer.Argument(help="By default, the model's name with .lahar.")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The destination, as an option.")] = None,
) -> None:
    """Save a model as a .lahar file."""
    path = output or destination or Path(f"{Path(model).stem}.lahar")
    if path.suffix.lower() == ".onnx" or path.resolve() == Path(model).resolve():
        raise InputError(f"this writes a .lahar file, and will not put it in the place of {str(path)!r}")
    with progress("Converting"):
        save(load(model), path)
    print(f"Wrote {path}, {path.stat().st_size:,} bytes.")


@app.command()
def inspect(
    model: ModelArgument,
    inputs: Inputs = None,
    shape: Shapes = None,
    dot: Annotated[Path | None, typer.Option(help="Draw the graph in this file, for Graphviz.")] = None,
    device: Device = "auto",
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Show what a model takes, gives and holds, and how it would run."""
    with progress("Loading"):
        graph = load(model)
    found = _inspect.declared(graph) | {"plan": None, "why_not_planned": None}
    arrays = _given_feeds(graph, inputs, shape)
    try:
        shapes = {name: x.shape for name, x in arrays.items()} if inputs else made_up_shapes(graph, shape or ())
        with progress("Planning"), Runner(graph, device, precision=precision) as runner:
            found["plan"] = _inspect.planned(runner, shapes, arrays)
    except (GraphError, OutOfMemoryError, UnsupportedError) as error:
        found["why_not_planned"] = str(error)
    except InputError as error:
        if inputs or shape:
            raise
        found["why_not_planned"] = f"{error} (Free axes are taken to be 1, unless --shape or -i says otherwise.)"
    if dot:
        draw(graph, set(found["plan"]["host_layers"] if found["plan"] else ()), dot)
    if as_json:
        print(json.dumps(found))
    else:
        _inspect.show(found)


@app.command()
def profile(
    model: ModelArgument,
    inputs: Inputs = None,
    shape: Shapes = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each step to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto to this file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a page of charts to this file.")] = None,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Show where a run's time and memory go."""
    with progress("Loading"):
        graph = load(model)
    feeds = _feeds(graph, inputs, shape)
    with progress("Profiling"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        measured = runner.profile(feeds)
    # Before printing, which ends the command if it is piped to `head`.
    for path, write in ((csv, measured.to_csv), (trace, measured.to_trace), (html, measured.to_html)):
        if path:
            write(path)
    shapes = {name: array.shape for name, array in feeds.items()}
    if as_json:
        print(json.dumps(_profile.as_data(measured, shapes)))
    else:
        _profile.show(measured, shapes)


def _feeds(graph: Graph, inputs: list[str] | None, shapes: list[str] | None) -> dict[str, Array]:
    return _given_feeds(graph, inputs, shapes) or made_up_feeds(graph, made_up_shapes(graph, shapes or ()))


def _given_feeds(graph: Graph, inputs: list[str] | None, shapes: list[str] | None) -> dict[str, Array]:
    if inputs and shapes:
        raise InputError("--shape is for inputs that are made up, so it cannot be given with -i")
    return read_feeds(inputs or [], list(graph.inputs))


@app.command()
def bench(
    model: ModelArgument,
    inputs: Inputs = None,
    shape: Shapes = None,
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
    feeds = _feeds(graph, inputs, shape)
    with progress("Measuring"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        rows = [measure(runner, each, seconds) for each in batches(graph, feeds, batch)]
    if as_json:
        print(json.dumps({"device": runner.device, "batches": rows}))
    else:
        report(rows, as_json=False)
        print(f"Measured on {runner.device}, upload and readback included.")


@app.command()
def tune(
    model: ModelArgument,
    inputs: Inputs = None,
    shape: Shapes = None,
    device: Device = "vulkan",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
    as_json: Json = False,
) -> None:
    """Find the fastest kernels for a model on this device, and keep them for later runs."""
    with progress("Loading"):
        graph = load(model)
    feeds = _feeds(graph, inputs, shape)
    with progress("Tuning"), Runner(graph, device, memory_limit=memory_limit, precision=precision) as runner:
        _, tuner = runner._thread.wait(partial(runner._model._examine, feeds, Tuner))
    tuner.save()
    contests = tuner.contests.values()
    if as_json:
        print(json.dumps({"device": runner.device, "contests": [contest._asdict() for contest in contests]}))
        return
    rows = [
        {
            "layer": layer,
            "winner": winner,
            "untuned_ms": f"{next(iter(seconds.values())) * 1e3:.3f}",
            "tuned_ms": f"{seconds[winner] * 1e3:.3f}",
            "wrong": ", ".join(wrong),
        }
        for layer, seconds, wrong, winner in contests
    ]
    report(rows)
    print(f"Kept the winners of {len(rows)} contests, for {runner.device} with this driver.")


app.command()(serve)


def _interrupt(*_: object) -> None:
    """Closing an engine waits for the device, which a software driver may keep for minutes as it compiles."""
    deadline = threading.Timer(2, os._exit, [130])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except LaharError as error:
        sys.exit(printable(f"{type(error).__name__}: {error}"))
