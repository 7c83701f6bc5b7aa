"""A stage's feeds, and the check of a caller's feeds against what the graph declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeAlias

import numpy as np

from lahar.graphs.errors import GraphError, InputError
from lahar.graphs.ir.dtypes import NARROW, Array, DType, limits, wide_type
from lahar.graphs.ir.layers import LayerGraph, OptionalType, SequenceType, TensorType
from lahar.graphs.tracing.carry import usual_carry
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.memory.tensors import DeviceArray, DeviceTensors, Tensor, as_shape

Data: TypeAlias = Array | DeviceArray

Outputs: TypeAlias = dict[str, Any]
"""NumPy arrays, or tensors for the outputs that stay on the device."""


@dataclass(slots=True)
class Feeds:
    """A stage's inputs, sorted by where they are. Each has its declared type and a shape that fits."""

    shapes: dict[str, tuple[int, ...]]
    """The shapes of the arrays and the tensors, in the order of the stage's inputs."""
    arrays: dict[str, Array]
    tensors: dict[str, DeviceArray] = field(default_factory=dict)
    containers: dict[str, Any] = field(default_factory=dict)
    """The sequences and optionals. They have no entry in `shapes`."""

    @classmethod
    def of(cls, arrays: dict[str, Array]) -> "Feeds":
        return cls({name: array.shape for name, array in arrays.items()}, arrays)

    @classmethod
    def for_stage(cls, stage: Stage, values: Mapping[str, Data]) -> "Feeds":
        """Picks a stage's inputs from the values that earlier stages have left."""
        feeds = cls({}, {}, {}, {name: values[name] for name in stage.inputs.keys() - stage.tensors.keys()})
        for name in stage.tensors:
            feeds.add(name, values[name])
        feeds.shapes.update((name, tuple(feeds.arrays[name].ravel().tolist())) for name in stage.size_inputs)
        return feeds

    def add(self, name: str, value: Data) -> None:
        if isinstance(value, DeviceArray):
            self.tensors[name] = value
        elif isinstance(value, np.ndarray):
            self.arrays[name] = value
        else:
            raise GraphError(f"{name!r} must be a tensor, but is a sequence or an empty optional")
        self.shapes[name] = value.shape

    @property
    def values(self) -> dict[str, Data]:
        return {**self.arrays, **self.tensors, **self.containers}


def check_feeds(
    inputs: Mapping[str, TensorType],
    tensors: DeviceTensors,
    given: Mapping[str, Any],
    *,
    copy: bool = False,
    shapes_only: bool = False,
    graph: LayerGraph | None = None,
) -> Feeds:
    """Converts a caller's feeds to the declared types, and raises InputError for any that does not fit.

    With `copy`, nothing is shared with the caller's arrays. With `shapes_only`, a tuple stands for an array's shape.
    With `graph`, the error says if a state would carry an input that is missing.
    """
    if not isinstance(given, (dict, Mapping)):
        raise InputError(f"feeds must be a dict with the keys {list(inputs)}, but are a {type(given).__name__}")
    if given.keys() != inputs.keys():
        given = {name: None for name, declared in inputs.items() if isinstance(declared, OptionalType)} | dict(given)
        if given.keys() != inputs.keys():
            raise InputError(_wrong_names(list(inputs), list(given), graph))
    feeds = Feeds({}, {}, {}, {})
    for name, declared in inputs.items():
        assert declared.dtype is not None
        feed = given[name]
        if type(declared) is not TensorType:
            feeds.containers[name] = _as_container(name, feed, declared)
            continue
        if shapes_only and isinstance(feed, tuple):
            feeds.shapes[name] = as_shape(feed, f"the shape of input {name!r}")
        elif isinstance(feed, Tensor):
            if feed.dtype != declared.dtype:
                raise InputError(f"input {name!r} must be {declared.dtype}, but the tensor is {feed.dtype}")
            feeds.tensors[name], feeds.shapes[name] = tensors.device_array(feed), feed.shape
        else:
            array = _as_array(name, feed, declared.dtype, copy)
            if declared.shape == () and array.size == 1:  # onnxruntime takes that for a scalar, so its users feed it.
                array = array.reshape(())
            feeds.arrays[name], feeds.shapes[name] = array, array.shape
        if not _fits(feeds.shapes[name], declared):
            raise InputError(_wrong_shape(name, feeds.shapes[name], declared))
    return feeds


def _as_container(name: str, feed: Any, declared: TensorType) -> Array | list[Array] | None:
    """Checks the feed of a sequence or an optional. Its arrays are copied, since they may come back as outputs."""

    def element(name: str, given: Any) -> Array:
        assert declared.dtype is not None
        array = _as_array(name, given, declared.dtype, copy=True)
        # Exporters give the elements of a sequence no axes when they do not know them.
        if not _fits(array.shape, declared) and (declared.shape or not isinstance(declared, SequenceType)):
            raise InputError(_wrong_shape(name, array.shape, declared))
        return array

    if feed is None and isinstance(declared, OptionalType):
        return None
    if not isinstance(declared, SequenceType):
        return element(name, feed)
    if not isinstance(feed, list | tuple):
        raise InputError(f"input {name!r} is a sequence, so it takes a list of arrays, not a {type(feed).__name__}")
    return [element(f"{name}[{place}]", x) for place, x in enumerate(feed)]


def to_numpy(given: Any, what: str) -> Array:
    try:
        only_dlpack = not hasattr(given, "__array__") and hasattr(given, "__dlpack__")
        return np.from_dlpack(given) if only_dlpack else np.asarray(given)
    except MemoryError:
        raise
    except Exception as error:  # Its own `__array__`, such as a torch tensor's, may raise anything.
        raise InputError(f"{what} is not an array: {error}") from error


def _as_array(name: str, feed: Any, dtype: DType, copy: bool) -> Array:
    """Converts a feed to `dtype`. It refuses a change of kind, as from float to int, and integers that do not fit."""
    array = feed if type(feed) is np.ndarray else to_numpy(feed, f"input {name!r}")
    if array.dtype is dtype:
        return array.copy("K") if copy else array
    if array.dtype == object and dtype.kind == "f" and all(isinstance(number, int | float) for number in array.flat):
        array = np.array([min(max(number, -1e308), 1e308) for number in array.flat], float).reshape(array.shape)
    if array.dtype != dtype:
        kinds = tuple(wide_type(each).kind.replace("u", "i") for each in (array.dtype, dtype))
        array = array.astype(NARROW[array.dtype]) if array.dtype in NARROW else array
        untyped = isinstance(feed, int | list | tuple | range) and (kinds == ("i", "f") or not array.size)
        if kinds[0] != kinds[1] and not untyped:
            raise InputError(
                f"input {name!r} must be {dtype} but is {array.dtype}. If that is meant, convert it with .astype."
            )
        if kinds == ("i", "i") and array.size:
            for extreme in (int(array.min()), int(array.max())):
                if not limits(dtype).min <= extreme <= limits(dtype).max:
                    raise InputError(f"input {name!r} must be {dtype}, which cannot hold its value {extreme}")
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=copy)


def _fits(shape: tuple[int, ...], declared: TensorType) -> bool:
    if declared.shape is None or shape == declared.shape:
        return True
    if len(shape) != len(declared.shape):
        return False
    for axis, wanted in enumerate(declared.shape):  # noqa: SIM110, since a generator takes twice as long.
        if shape[axis] != wanted and isinstance(wanted, int):
            return False
    return True


def _wrong_names(wanted: list[str], given: list[Any], graph: LayerGraph | None) -> str:
    missing = [name for name in wanted if name not in given]
    problems = [f"input {name!r} is missing" for name in missing]
    for name in given:
        if name not in wanted:
            hints = get_close_matches(str(name), missing, 1)
            problems.append(f"there is no input {name!r}" + "".join(f" (is it {hint!r}?)" for hint in hints))
    message = f"{'; '.join(problems)}. The graph's inputs are {wanted}."
    pairs = usual_carry(graph).items() if graph else ()
    if carried := [(output, name) for output, name in pairs if name in missing]:
        output, name = carried[0]
        message += f" A state can carry {output!r} of each run to {name!r}: make one with state(), and pass it to run."
    return message


def _wrong_shape(name: str, shape: tuple[int, ...], declared: TensorType) -> str:
    wanted = ", ".join("?" if size is None else str(size) for size in declared.shape or ())
    message = f"input {name!r} must have shape ({wanted}) but has {shape}."
    if len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), declared):
        return f"{message} It looks channels-last: try {name}.transpose(0, 3, 1, 2)."
    if _fits((1, *shape), declared):
        return f"{message} It seems to lack the batch axis: try {name}[None]."
    return message
