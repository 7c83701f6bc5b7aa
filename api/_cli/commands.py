"""The command line. Each command imports what it needs when it runs, so that none waits for the others' imports."""

import json
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

import lahar
from lahar._cli import cache
from lahar._cli.chat import chat
from lahar._cli.serve import serve
from lahar._cli.terminal import (
    AllowKernels,
    Device,
    Inputs,
    Json,
    MemoryLimit,
    ModelArgument,
    Operators,
    Precision,
    Shapes,
    StreamWeights,
    progress,
    report,
)
from lahar.graphs.errors import GraphError, InputError, LaharError, OutOfMemoryError, UnsupportedError
from lahar.scheduler.diagnostics.printable import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Runs neural networks on a GPU, through Vulkan.")


@app.callback(invoke_without_command=True)
def options(show: Annotated[bool, typer.Option("--version", help="Print Lahar's version.")] = False) -> None:
    if show:
        print(lahar.__version__)
        raise typer.Exit


@app.command()
def devices(as_json: Json = False) -> None:
    """List the Vulkan devices, best first."""
    from lahar.workers.vulkan import discovery, missing_driver

    report(found := discovery.describe_devices(), as_json)
    if found[0]["kind"] == "software":
        missing_driver.warn_once()


@app.command()
def run(
    model: ModelArgument,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The .npz file to write.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare every step with the host's evaluation.")] = False,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
    as_json: Json = False,
) -> None:
    """Run a model once."""
    from lahar._cli.destinations import load_for_writing
    from lahar._cli.npz import read_feeds, write_outputs
    from lahar._cli.source import Source
    from lahar.graphs.ir.layers import container_of

    if output and output.suffix.lower() == ".npy":
        raise InputError(f"outputs are written by name, in an .npz file. Try -o {output.with_suffix('.npz')}")
    graph = load_for_writing(Source(model, operator, allow_kernels), inputs, output)
    if listed := [name for name, x in {**graph.inputs, **graph.outputs}.items() if container_of(x)]:
        raise UnsupportedError(
            f"{listed[0]!r} is a sequence or an optional, which an .npz file cannot hold. Use Python."
        )
    if graph.inputs and not inputs:
        raise InputError(f"give the inputs {list(graph.inputs)} with -i FILE.npz, or each with -i NAME=FILE.npy")
    feeds = read_feeds(inputs or [], list(graph.inputs))
    start = time.perf_counter()
    runner = lahar.Runner(graph, device, memory_limit=memory_limit, precision=precision, stream_weights=stream_weights)
    with progress("Running"), runner:
        if check:
            from lahar._runner import run_observed
            from lahar.scheduler.diagnostics.check import Checker

            outputs, checker = run_observed(runner, feeds, Checker)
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
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
) -> None:
    """Save a model as a .lahar file."""
    from lahar._cli.destinations import load_for_writing
    from lahar._cli.source import Source

    if output and destination and output != destination:
        raise InputError(f"give one destination, not both {str(destination)!r} and {str(output)!r}")
    path = output or destination or Path(f"{Path(model).stem}.lahar")
    graph = load_for_writing(Source(model, operator, allow_kernels), None, path)
    with progress("Converting"):
        lahar.save(graph, path)
    print(f"Wrote {path}, {path.stat().st_size:,} bytes." if path.is_file() else f"Wrote to {path}.")


@app.command()
def inspect(
    model: ModelArgument,
    inputs: Inputs = None,
    shape: Shapes = None,
    dot: Annotated[Path | None, typer.Option(help="Draw the graph in this file, for Graphviz.")] = None,
    device: Device = "auto",
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
    as_json: Json = False,
) -> None:
    """Show what a model takes, gives and holds, and how it would run."""
    from lahar._cli import inspection
    from lahar._cli.destinations import load_for_writing
    from lahar._cli.drawing import draw
    from lahar._cli.sample_feeds import given_feeds, sample_shapes
    from lahar._cli.source import Source

    graph = load_for_writing(Source(model, operator, allow_kernels), inputs, dot)
    found = inspection.declared(graph) | {"plan": None, "why_not_planned": None}
    arrays = given_feeds(graph, inputs, shape)
    try:
        shapes = {name: x.shape for name, x in arrays.items()} if inputs else sample_shapes(graph, shape or ())
        with progress("Planning"), lahar.Runner(graph, device, precision=precision) as runner:
            found["plan"] = inspection.planned(runner, shapes, arrays)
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
        inspection.show(found)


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
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
    as_json: Json = False,
) -> None:
    """Show where a run's time and memory go."""
    from lahar._cli import profile_report
    from lahar._cli.destinations import load_for_writing
    from lahar._cli.sample_feeds import feeds_for
    from lahar._cli.source import Source

    graph = load_for_writing(Source(model, operator, allow_kernels), inputs, csv, trace, html)
    feeds = feeds_for(graph, inputs, shape)
    runner = lahar.Runner(graph, device, memory_limit=memory_limit, precision=precision, stream_weights=stream_weights)
    with progress("Profiling"), runner:
        measured = runner.profile(feeds)
    # Before printing, which ends the command if it is piped to `head`.
    for path, write in ((csv, measured.to_csv), (trace, measured.to_trace), (html, measured.to_html)):
        if path:
            write(path)
    shapes = {name: array.shape for name, array in feeds.items()}
    if as_json:
        print(json.dumps(profile_report.as_data(measured, shapes)))
    else:
        profile_report.show(measured, shapes)


@app.command()
def bench(
    model: Annotated[str | None, typer.Argument(help="An ONNX or .lahar file, or hf://owner/repo/file.")] = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="A batch size to try; repeat it for several.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="How long to run each batch size. By default 2.")] = None,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
    as_json: Json = False,
    on_device: Annotated[bool, typer.Option("--report", help="The same as giving no model.")] = False,
) -> None:
    """Measure a model's latency, throughput and peak memory. With no model, check and measure the device."""
    from lahar._cli.bench.model import batches, measure, usual_sizes
    from lahar._cli.sample_feeds import feeds_for
    from lahar._cli.source import Source

    if on_device and model is not None:
        raise InputError("give either a model or --report, which brings its own graphs")
    if model is None:
        from lahar._cli.bench.report import print_report

        if inputs or shape or batch or seconds is not None or stream_weights or precision != "fp32" or operator:
            raise InputError("with no model, this takes only --device, --memory-limit and --json")
        print_report(device, memory_limit, as_json)
        return
    graph = Source(model, operator, allow_kernels).read().graph
    feeds = feeds_for(graph, inputs, shape)
    runner = lahar.Runner(graph, device, memory_limit=memory_limit, precision=precision, stream_weights=stream_weights)
    with progress("Measuring"), runner:
        sizes = batch or usual_sizes(graph, feeds if shape else {})
        rows = [measure(runner, each, 2 if seconds is None else seconds) for each in batches(graph, feeds, sizes)]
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
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
    as_json: Json = False,
) -> None:
    """Find the fastest kernels for a model on this device, and keep them for later runs."""
    from lahar._cli.sample_feeds import feeds_for
    from lahar._cli.source import Source
    from lahar._runner import run_observed
    from lahar.scheduler.diagnostics.autotune import Autotuner

    graph = Source(model, operator, allow_kernels).read().graph
    feeds = feeds_for(graph, inputs, shape)
    runner = lahar.Runner(graph, device, memory_limit=memory_limit, precision=precision, stream_weights=stream_weights)
    with progress("Tuning"), runner:
        _, tuner = run_observed(runner, feeds, Autotuner)
    tuner.save()
    contests = tuner.results.values()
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
            "spilling": ", ".join(spilling),
        }
        for layer, seconds, wrong, winner, spilling in contests
    ]
    report(rows)
    print(f"Kept the winners of {len(rows)} contests, for {runner.device} with this driver.")


app.command()(chat)
app.command()(serve)
app.add_typer(cache.app, name="cache")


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
        sys.exit("\n  ".join(map(printable, f"{type(error).__name__}: {error}".split("\n"))))
