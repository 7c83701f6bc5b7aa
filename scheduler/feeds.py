"""Checks what a caller feeds against what the graph declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph, TensorType
from lahar.graphs.primitives import Array, DType
from lahar.scheduler.tensors import Resident, Tensor, Tensors, as_shape


@dataclass(frozen=True)
class Feeds:
    """Each has the declared type and a shape that fits. `shapes` has them all, in the order of the graph's inputs."""

    shapes: dict[str, tuple[int, ...]]
    arrays: dict[str, Array]
    tensors: dict[str, Resident] = field(default_factory=dict)

    @classmethod
    def of(cls, arrays: dict[str, Array]) -> "Feeds":
        return cls({name: array.shape for name, array in arrays.items()}, arrays)


def check_feeds(
    graph: Graph, tensors: Tensors, given: Mapping[str, Any], *, copy: bool = False, shapes_only: bool = False
) -> Feeds:
    """With `copy`, nothing is shared with the caller's arrays. With `shapes_only`, a tuple is a shape."""
    inputs = graph.inputs
    if not isinstance(given, Mapping):
        raise InputError(f"feeds must be a dict with the keys {list(inputs)}, but are a {type(given).__name__}")
    if given.keys() != inputs.keys():
        raise InputError(_wrong_names(list(inputs), list(given)))
    feeds = Feeds({}, {})
    for name, declared in inputs.items():
        assert declared.dtype is not None
        feed = given[name]
        if shapes_only and isinstance(feed, tuple):
            feeds.shapes[name] = as_shape(feed, f"the shape of input {name!r}")
        elif isinstance(feed, Tensor):
            if feed.dtype != declared.dtype:
                raise InputError(f"input {name!r} must be {declared.dtype}, but the tensor is {feed.dtype}")
            feeds.tensors[name], feeds.shapes[name] = tensors.resident(feed), feed.shape
        else:
            feeds.arrays[name] = _as_array(name, feed, declared.dtype, copy)
            feeds.shapes[name] = feeds.arrays[name].shape
        if not _fits(feeds.shapes[name], declared):
            raise InputError(_wrong_shape(name, feeds.shapes[name], declared))
    return feeds


def _as_array(name: str, feed: Any, dtype: DType, copy: bool) -> Array:
    try:
        array = np.asarray(feed)
    except (ValueError, TypeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype == object and dtype.kind == "f" and all(isinstance(number, int | float) for number in array.flat):
        array = np.array([min(max(number, -1e308), 1e308) for number in array.flat], float).reshape(array.shape)
    if array.dtype != dtype:
        kinds = array.dtype.kind.replace("u", "i"), dtype.kind.replace("u", "i")
        untyped = isinstance(feed, int | list | tuple | range) and (kinds == ("i", "f") or not array.size)
        if kinds[0] != kinds[1] and not untyped:
            raise InputError(
                f"input {name!r} must be {dtype} but is {array.dtype}. If that is meant, convert it with .astype."
            )
        if kinds == ("i", "i") and array.size:
            for extreme in (int(array.min()), int(array.max())):
                if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                    raise InputError(f"input {name!r} must be {dtype}, which cannot hold its value {extreme}")
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=copy)


def _fits(shape: tuple[int, ...], declared: TensorType) -> bool:
    return declared.shape is None or (
        len(shape) == len(declared.shape)
        and all(
            size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared.shape, strict=True)
        )
    )


def _wrong_names(wanted: list[str], given: list[Any]) -> str:
    missing = [name for name in wanted if name not in given]
    problems = [f"input {name!r} is missing" for name in missing]
    for name in given:
        if name not in wanted:
            hints = get_close_matches(str(name), missing, 1)
            problems.append(f"there is no input {name!r}" + "".join(f" (is it {hint!r}?)" for hint in hints))
    return f"{'; '.join(problems)}. The graph's inputs are {wanted}."


def _wrong_shape(name: str, shape: tuple[int, ...], declared: TensorType) -> str:
    wanted = ", ".join("?" if size is None else str(size) for size in declared.shape or ())
    message = f"input {name!r} must have shape ({wanted}) but has {shape}."
    if len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), declared):
        return f"{message} It looks channels-last: try {name}.transpose(0, 3, 1, 2)."
    if _fits((1, *shape), declared):
        return f"{message} It seems to lack the batch axis: try {name}[None]."
    return message
