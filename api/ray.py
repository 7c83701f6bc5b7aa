"""A model as a callable for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lahar._ray_gpu import assigned_device
from lahar._runner import Runner
from lahar.graphs.errors import InputError
from lahar.graphs.formats.loading import load
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.model.graph import Graph

__all__ = ["Predictor"]


class Predictor:
    """Turns the columns named as a graph's inputs into columns named as its outputs. Other columns pass through.

    `graph` may be a path, for each actor to load. `device` "vulkan" or "auto" means the GPU that Ray assigned to the
    actor, if it assigned one. `max_batch` and `pad` are those of a stream, and the other options those of `Runner`.
    """

    def __init__(
        self,
        graph: Graph | str | os.PathLike[str],
        device: str | int = "vulkan",
        *,
        max_batch: int = 32,
        pad: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        if device in ("vulkan", "auto") and (assigned := assigned_device()) is not None:
            device = assigned
        self._runner = Runner(graph if isinstance(graph, Graph) else load(graph), device, **options)
        self._max_batch, self._pad = max_batch, pad

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Runs one batch of columns. Each row is an item of a stream, so no answer depends on Ray's batch size."""
        graph = self._runner.graph
        if not isinstance(batch, Mapping):
            raise InputError(f"a batch must be a dict of columns but is a {type(batch).__name__}. Omit batch_format.")
        if missing := [name for name in graph.inputs if name not in batch]:
            raise InputError(f"there is no column for input {missing[0]!r}. The columns are {list(batch)}.")
        others = {name: column for name, column in batch.items() if name not in graph.inputs}
        if taken := [name for name in graph.outputs if name in others]:
            raise InputError(f"output {taken[0]!r} would overwrite the column of that name. Rename or drop the column.")
        items = (
            {name: _cell(name, cell)[None] for name, cell in zip(graph.inputs, row, strict=True)}
            for row in zip(*(batch[name] for name in graph.inputs), strict=True)
        )
        results = list(self._runner.stream(items, max_batch=self._max_batch, pad=self._pad))
        return others | {name: _column(name, [outputs[name] for outputs in results]) for name in graph.outputs}


def _cell(name: str, cell: Any) -> Array:
    """Converts one cell of a column to an array. Parquet's lists of lists arrive as arrays of arrays."""
    if cell is None:
        raise InputError(f"column {name!r} holds a null")
    if not isinstance(cell, np.ndarray) or cell.dtype != object:
        return np.asarray(cell)
    parts = [_cell(name, part) for part in cell]
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"a row of column {name!r} holds lists of unequal lengths")
    return np.array(parts)


def _column(name: str, rows: Sequence[Array]) -> Array:
    """Joins the rows of one output: into one array if their shapes agree, and otherwise into an array of objects."""
    shapes = {row.shape for row in rows}
    if wrong := [shape for shape in shapes if shape[:1] != (1,)]:
        raise InputError(f"output {name!r} must have the batch as its first axis, but one row gave shape {wrong[0]}")
    return np.concatenate(rows) if len(shapes) == 1 else np.fromiter((row[0] for row in rows), object, len(rows))
