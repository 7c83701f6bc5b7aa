"""The command line."""

import json
import re
import sys
import time
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from lahar._bench import batches, made_up_feeds, measure
from lahar._npz import read_feeds, write_outputs
from lahar._runner import Runner
from lahar.graphs.errors import LaharError
from lahar.graphs.graph import Graph
from lahar.graphs.lahar_file import save
from lahar.graphs.loading import load
from lahar.workers import discovery

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Runs neural networks on any GPU, through Vulkan.")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


ModelArgument = Annotated[str, typer.Argument(help="An ONNX or .lahar file, or hf://owner/repo/file.")]
Inputs = Annotated[list[str] | None, typer.Option("-i", "--input", help="FILE.npz or NAME=FILE.npy.")]
Device = Annotated[str, typer.Option(help="auto, vulkan, host, an index or part of a name.")]
MemoryLimit = Annotated[int | None, typer.Option(parser=_size, metavar="SIZE", help="Such as 512MiB.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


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
    _report(rows, as_json)


@app.command()
def run(
    model: ModelArgument,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The .npz file to write.")] = None,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
) -> None:
    """Run a model once."""
    with _progress("Loading"):
        graph = load(model)
    feeds = read_feeds(inputs or [], list(graph.inputs))
    start = time.perf_counter()
    with _progress("Running"), _runner(graph, device, memory_limit) as runner:
        outputs = runner.run(feeds)
    seconds = time.perf_counter() - start
    if output:
        write_outputs(output, outputs)
    rows = [{"output": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in outputs.items()]
    if as_json:
        print(json.dumps({"device": runner.device, "seconds": seconds, "outputs": rows}))
    else:
        _report(rows, as_json=False)
        print(f"Compiled and ran on {runner.device} in {seconds:.2f} s.")


@app.command()
def convert(
    model: ModelArgument,
    destination: Annotated[Path | None, typer.Argument(help="By default, the model's name with .lahar.")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The destination, as an option.")] = None,
) -> None:
    """Save a model as a .lahar file."""
    with _progress("Converting"):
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
    as_json: Json = False,
) -> None:
    """Measure a model's latency, throughput and peak memory."""
    with _progress("Loading"):
        graph = load(model)
    feeds = read_feeds(inputs, list(graph.inputs)) if inputs else made_up_feeds(graph)
    with _progress("Measuring"), _runner(graph, device, memory_limit) as runner:
        rows = [measure(runner, each, seconds) for each in batches(graph, feeds, batch)]
    if as_json:
        print(json.dumps({"device": runner.device, "batches": rows}))
    else:
        _report(rows, as_json=False)
        print(f"Measured on {runner.device}, upload and readback included.")


def _runner(graph: Graph, device: str, memory_limit: int | None) -> Runner:
    return Runner(graph, int(device) if device.isdecimal() else device, memory_limit=memory_limit)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except LaharError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _progress(doing: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(doing)


def _report(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    table = Table(box=None)
    for heading in rows[0] if rows else ():
        table.add_column(heading.replace("_", " "), overflow="fold")
    for row in rows:
        # Names come from the user's file: the terminal must show them, not obey them.
        table.add_row(*(repr(cell)[1:-1] if isinstance(cell, str) else str(cell) for cell in row.values()))
    Console(markup=False, emoji=False, highlight=False).print(table)
