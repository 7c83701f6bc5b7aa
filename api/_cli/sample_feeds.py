"""Feeds for a user who gives none."""

import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from lahar._cli.npz import read_feeds
from lahar._cli.terminal import by_name
from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array, wide_type
from lahar.graphs.model.graph import Graph


def feeds_for(graph: Graph, inputs: list[str] | None, shapes: list[str] | None) -> dict[str, Array]:
    """Returns the feeds that -i gives, or else made-up ones of the shapes that --shape gives."""
    return given_feeds(graph, inputs, shapes) or sample_feeds(graph, sample_shapes(graph, shapes or ()))


def given_feeds(graph: Graph, inputs: list[str] | None, shapes: list[str] | None) -> dict[str, Array]:
    if inputs and shapes:
        raise InputError("--shape is for inputs that are made up, so it cannot be given with -i")
    return read_feeds(inputs or [], list(graph.inputs))


def sample_shapes(graph: Graph, options: Sequence[str] = ()) -> dict[str, tuple[int, ...]]:
    """Each option is NAME=1x128, and also fixes the axes of other inputs that have the same names. The rest are 1."""
    given = by_name("--shape", (_parse(graph, option) for option in options))
    named = {
        axis: size
        for name, shape in given.items()
        for axis, size in zip(graph.inputs[name].shape or (), shape, strict=False)
        if isinstance(axis, str)
    }
    for name, (_, declared) in graph.inputs.items():
        if name not in given and declared is None:
            raise InputError(f"input {name!r} declares no shape, so give one with --shape, or give feeds with -i")
        if name not in given and any(not isinstance(n, int) and n not in named for n in (declared or ())[1:]):
            warnings.warn(f"the free axes of input {name!r} are taken to be 1. Set them with --shape.", stacklevel=1)
        given.setdefault(name, tuple(n if isinstance(n, int) else named.get(n or "", 1) for n in declared or ()))
    return {name: given[name] for name in graph.inputs}


def _parse(graph: Graph, option: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = option.rpartition("=")
    listed = shape.strip("[]() ").removesuffix(",")
    sizes = re.split(r" *[xX×,] *", listed) if listed else []
    if not name or not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"--shape takes an input's name and sizes, as in NAME=1x128 or NAME=1,128, but is {option!r}")
    if name not in graph.inputs:
        raise InputError(f"there is no input {name!r}. The graph's inputs are {list(graph.inputs)}.")
    return name, tuple(map(int, sizes))


def sample_feeds(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Floats from 0 to 1. All else is 1, which suits an index, a length and a mask alike."""
    feeds, random = {}, np.random.default_rng(0)
    for name, shape in shapes.items():
        dtype = np.dtype(graph.inputs[name].dtype)
        try:
            numbers = random.random(shape, np.float32) if wide_type(dtype).kind == "f" else np.ones(shape, dtype)
            feeds[name] = numbers.astype(dtype, copy=False)
        except (MemoryError, ValueError):
            raise InputError(f"input {name!r} of shape {shape} is too large to make up") from None
    return feeds
