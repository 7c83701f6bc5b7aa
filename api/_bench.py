"""The measurements behind `lahar bench`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lahar._runner import Runner
from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph
from lahar.graphs.primitives import Array


def _batch_axes(graph: Graph) -> dict[str, int]:
    """The first input's first free axis, and those that share its name."""
    shapes = {name: shape or () for name, (_, shape) in graph.inputs.items()}
    free = [size for size in next(iter(shapes.values()), ()) if not isinstance(size, int)]
    return {name: shape.index(free[0]) for name, shape in shapes.items() if free and free[0] in shape}


def batches(
    graph: Graph, feeds: Mapping[str, Array], sizes: Sequence[int] | None
) -> Iterator[tuple[int, dict[str, Array]]]:
    """The feeds with their rows repeated up to each size, smallest first."""
    axes = {name: axis for name, axis in _batch_axes(graph).items() if name in feeds and axis < feeds[name].ndim}
    if sizes and not axes:
        raise InputError("--batch needs a free axis in the model's first input")
    for size in sorted(sizes or ([1, 8, 32] if axes else [1])):
        yield size, {**feeds, **{name: feeds[name].take(range(size), axis, mode="wrap") for name, axis in axes.items()}}


def measure(runner: Runner, batch: tuple[int, Mapping[str, Array]], seconds: float) -> dict[str, Any]:
    size, feeds = batch
    runner.trim()
    runner.run(feeds)
    moments = [time.perf_counter()]
    while len(moments) < 4 or moments[-1] - moments[0] < seconds:
        runner.run(feeds)
        moments.append(time.perf_counter())
    times = np.diff(moments)
    percentiles = {f"p{share}_ms": round(float(np.percentile(times, share)) * 1e3, 3) for share in (50, 90, 99)}
    rate = round(size / float(times.mean()), 1)
    return {"batch": size, **percentiles, "rows_a_second": rate, "peak_bytes": runner.memory().peak}
