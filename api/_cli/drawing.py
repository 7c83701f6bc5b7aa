"""Draws a graph in Graphviz's DOT language."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lahar.graphs.cache.atomic import replacing
from lahar.graphs.ir.layers import layers_of
from lahar.graphs.model.graph import Graph
from lahar.graphs.operators import is_supported
from lahar.scheduler.diagnostics.printable import printable

MAX_LABEL_LINE = 100
"""A line of a node's label is cut after this many characters."""

# Graphviz reads backslash codes and HTML entities even in a plain label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def draw(graph: Graph, host_layers: Collection[str], path: Path) -> None:
    """Writes the graph as a DOT file. Unsupported layers and `host_layers` get colours of their own."""
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(graph, host_layers))


def _lines(graph: Graph, host_layers: Collection[str]) -> Iterator[str]:
    """Yields the DOT source, without constants. Node ids are numbers, so a layer's name appears only in a label."""
    layers = [layer for layer in layers_of(graph) if not layer.is_a("Constant")]
    sources = {name: number for number, layer in enumerate(layers) for name in layer.outputs}
    yield "digraph {"
    yield '  node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica, fontsize=10];'
    for number, layer in enumerate(layers):
        if layer.is_a("Input"):
            yield _node(number, "lightblue", "input", layer.outputs[0])
        elif not is_supported(layer):
            yield _node(number, "salmon", f"{layer.op} (unsupported)", layer.name)
        elif layer.name in host_layers:
            yield _node(number, "khaki", f"{layer.op} (on the host)", layer.name)
        else:
            yield _node(number, "white", layer.op, layer.name)
        yield from (f"  {sources[name]} -> {number};" for name in dict.fromkeys(layer.reads) if name in sources)
    for number, name in enumerate(graph.outputs, len(layers)):
        yield _node(number, "lightblue", "output", name)
        if name in sources:
            yield f"  {sources[name]} -> {number};"
    yield "}"


def _node(number: int, colour: str, *lines: str) -> str:
    shown = (line if len(line) <= MAX_LABEL_LINE else f"{line[:MAX_LABEL_LINE]}..." for line in map(printable, lines))
    label = "\\n".join(line.translate(_ESCAPES) for line in shown)
    return f'  {number} [label="{label}", fillcolor={colour}];'
