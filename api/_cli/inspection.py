"""What `lahar inspect` finds out about a model, and how it prints it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from lahar._cli.sample_feeds import sample_feeds
from lahar._cli.terminal import in_units, report, say, shapes_in_words
from lahar._runner import Runner, with_model
from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer, TensorType, needed_layers
from lahar.graphs.model.graph import Graph
from lahar.graphs.operators import is_supported
from lahar.scheduler.model import Model, executable_of
from lahar.scheduler.requests.joining import why_not_joined


def declared(graph: Graph) -> dict[str, Any]:
    """What the file alone says."""
    layers = list(_with_subgraphs(graph))
    return {
        "inputs": _ends(graph.inputs),
        "outputs": _ends(graph.outputs),
        "operators": dict(Counter(map(_operator, layers)).most_common()),
        "constant_bytes": graph.constant_bytes,
        "unsupported": [
            {"layer": x.name, "operator": _operator(x), "opset": x.opset} for x in layers if not is_supported(x)
        ],
    }


def planned(runner: Runner, shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Array]) -> dict[str, Any]:
    """What compiling says. With no arrays it plans from shapes alone, unless the graph's sizes depend on data."""
    feeds: Mapping[str, Any] = arrays or shapes
    try:
        plan = runner.plan(feeds)
    except InputError:
        if arrays:
            raise
        plan = runner.plan(feeds := sample_feeds(runner.graph, shapes))
    why_not = with_model(runner, partial(_why_not_batchable, feeds))
    return {
        "device": runner.device,
        "shapes": shapes,
        "steps": len(plan.steps),
        "dispatches": plan.dispatches,
        "host_layers": plan.host_layers,
        "batchable": why_not is None,
        "why_not_batchable": why_not,
        "arena_bytes": plan.arena_bytes,
        "peak_live_bytes": plan.peak_live_bytes,
        "unshared_bytes": plan.unshared_bytes,
    }


async def _why_not_batchable(feeds: Mapping[str, Any], model: Model) -> str | None:
    executable = executable_of(model)
    return why_not_joined(executable.stage, await executable.full_trace(executable.check(feeds, shapes_only=True)))


def show(found: Mapping[str, Any]) -> None:
    for key in ("inputs", "outputs"):
        ends = [x | {"dtype": x["dtype"] or "?", "shape": _shape_in_words(x["shape"])} for x in found[key]]
        report(ends, title=key.title())
    report([{"operator": op, "layers": count} for op, count in found["operators"].items()], title="Operators")
    if found["unsupported"]:
        report(found["unsupported"], title="Unsupported")
    say(f"Constants: {in_units(found['constant_bytes'])}.")
    if not (plan := found["plan"]):
        say(f"Not planned: {found['why_not_planned']}")
        return
    say(f"Planned on {plan['device']}, for {shapes_in_words(plan['shapes'])}.")
    say(f"Steps: {plan['steps']:,}, in {plan['dispatches']:,} dispatches.")
    say(f"On the host: {'all' if plan['device'] == 'host' else ', '.join(plan['host_layers']) or 'nothing'}.")
    say("Batching: yes." if plan["batchable"] else f"Batching: no, because {plan['why_not_batchable']}.")
    arena, live, unshared = (in_units(plan[key]) for key in ("arena_bytes", "peak_live_bytes", "unshared_bytes"))
    say(f"Arena: {arena}, with at most {live} alive. With no reuse it would be {unshared}.")


def _with_subgraphs(graph: Graph) -> Iterator[Layer]:
    for layer in needed_layers(graph):
        if not (layer.is_a("Input") or layer.is_a("Constant")):
            yield layer
        for body in layer.attributes.values():
            yield from _with_subgraphs(body) if isinstance(body, Graph) else ()


def _operator(layer: Layer) -> str:
    return f"{layer.domain}.{layer.op}" if layer.domain else layer.op


def _ends(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": dtype and str(dtype), "shape": shape} for name, (dtype, shape) in types.items()]


def _shape_in_words(shape: Iterable[int | str | None] | None) -> str:
    return "?" if shape is None else f"({', '.join('?' if size is None else str(size) for size in shape)})"
