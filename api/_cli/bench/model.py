"""`lahar bench MODEL`: a model's latency, throughput and peak memory at each batch size."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lahar._runner import Runner
from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.model.graph import Graph


def _batch_axes(graph: Graph) -> dict[str, int]:
    """Maps each input to its batch axis: the first input's first free axis, and any axis of the same name."""
    shapes = {name: shape or () for name, (_, shape) in graph.inputs.items()}
    free = [size for size in next(iter(shapes.values()), ()) if not isinstance(size, int)]
    return {name: shape.index(free[0]) for name, shape in shapes.items() if free and free[0] in shape}


def usual_sizes(graph: Graph, shaped: Mapping[str, Array]) -> list[int]:
    """Returns the batch sizes for a user who names none: 1, 8, 32, and that of the feeds whose shapes they chose."""
    axes = _batch_axes(graph)
    chosen = {shaped[name].shape[axis] for name, axis in axes.items() if name in shaped and axis < shaped[name].ndim}
    return [*{1, 8, 32, *chosen}] if axes else []


def batches(graph: Graph, feeds: Mapping[str, Array], sizes: Sequence[int]) -> Iterator[tuple[int, dict[str, Array]]]:
    """Yields each batch size, smallest first, with the feeds repeated along their batch axes to that size."""
    axes = {name: axis for name, axis in _batch_axes(graph).items() if name in feeds and axis < feeds[name].ndim}
    if sizes and not _batch_axes(graph):
        raise InputError("--batch needs a free axis in the model's first input")
    for size in sorted(sizes or [1]):
        yield size, {**feeds, **{name: feeds[name].take(range(size), axis, mode="wrap") for name, axis in axes.items()}}


def measure(runner: Runner, batch: tuple[int, Mapping[str, Array]], seconds: float) -> dict[str, Any]:
    """Returns one batch's latency percentiles, throughput and peak memory.

    After one warm-up run, it times at least three runs, and goes on until `seconds` have passed.
    """
    size, feeds = batch
    runner.trim()
    runner.run(feeds)
    timestamps = [time.perf_counter()]
    while len(timestamps) < 4 or timestamps[-1] - timestamps[0] < seconds:
        runner.run(feeds)
        timestamps.append(time.perf_counter())
    latencies = np.diff(timestamps)
    percentiles = {f"p{rank}_ms": round(float(np.percentile(latencies, rank)) * 1e3, 3) for rank in (50, 90, 99)}
    rate = round(size / float(latencies.mean()), 1)
    return {"batch": size, **percentiles, "rows_a_second": rate, "peak_bytes": runner.memory().peak}
