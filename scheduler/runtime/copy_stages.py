"""Stages of one or two layers, with which the scheduler itself copies tensors on the device."""

from functools import cache

import numpy as np

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.layers import Layer, TensorType
from lahar.graphs.ir.values import constant
from lahar.graphs.tracing.stages import Stage

INDEX = TensorType(np.dtype(np.int64), None)


@cache
def concat_stage(parts: int, dtype: DType) -> Stage:
    """Returns a stage that concatenates its inputs `0`, `1`… as its output `y`."""
    names = tuple(map(str, range(parts)))
    layer = Layer("join", "Concat", names, ("y",), {"axis": 0})
    return Stage((layer,), ("y",), dict.fromkeys(names, TensorType(dtype, None)))


@cache
def gather_stage(rank: int, dtype: DType) -> Stage:
    """Returns a stage whose output `y` has some `rows` of `x`, cut down to `shape`."""
    layers = Layer("rows", "Gather", ("x", "rows"), ("taken",)), Layer("cut", "Slice", ("taken", "0", "shape"), ("y",))
    inputs = {"x": TensorType(dtype, None), "rows": INDEX, "shape": INDEX}
    return Stage(layers, ("y",), inputs, {"shape": (rank,)}, {"0": constant(np.zeros(rank, np.int64))})


@cache
def scatter_stage(dtype: DType) -> Stage:
    """Returns a stage whose output `y` is `x` with `updates` written to some `rows`."""
    inputs = {"x": TensorType(dtype, None), "rows": INDEX, "updates": TensorType(dtype, None)}
    return Stage((Layer("rows", "ScatterND", tuple(inputs), ("y",)),), ("y",), inputs)
