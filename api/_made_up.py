"""Feeds for a user who gives none."""

import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph
from lahar.graphs.primitives import Array


def made_up_shapes(graph: Graph, options: Sequence[str] = ()) -> dict[str, tuple[int, ...]]:
    """Each option is NAME=1x128, and also fixes the axes of other inputs that have the same names. The rest are 1."""
    given = dict(_parse(graph, option) for option in options)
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
    if not (match := re.fullmatch(r"(?s)(.+)=((?:[0-9]{1,18}x)*[0-9]{1,18})?", option)):
        raise InputError(f"--shape takes an input's name and sizes, as in NAME=1x128, but is {option!r}")
    if match[1] not in graph.inputs:
        raise InputError(f"there is no input {match[1]!r}. The graph's inputs are {list(graph.inputs)}.")
    return match[1], tuple(map(int, match[2].split("x"))) if match[2] else ()


def made_up_feeds(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Floats from 0 to 1. All else is 1, which suits an index, a length and a mask alike."""
    feeds, random = {}, np.random.default_rng(0)
    for name, shape in shapes.items():
        dtype = np.dtype(graph.inputs[name].dtype)
        try:
            numbers = random.random(shape, np.float32) if dtype.kind == "f" else np.ones(shape, dtype)
            feeds[name] = numbers.astype(dtype, copy=False)
        except (MemoryError, ValueError):
            raise InputError(f"input {name!r} of shape {shape} is too large to make up") from None
    return feeds
