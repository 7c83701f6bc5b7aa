"""The messages of the Open Inference Protocol, with Triton's binary tensors."""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lahar.graphs.errors import InputError, UnsupportedError
from lahar.graphs.ir.dtypes import NARROW, Array, DType
from lahar.graphs.ir.layers import TensorType, container_of

T = TypeVar("T")

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
"""Of every model."""
MOST_AXES = 32
LONGEST_SEQUENCE_ID = 128

KINDS = {dict: "an object", list: "an array", str: "a string", int: "a whole number", bool: "true or false"}
_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_OTHER_EXTENSIONS = {"classification", "shared_memory_region"}
_SEQUENCE_KEYS = "sequence_id", "sequence_start", "sequence_end"

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 200, 2
shown = _brief.repr
"""What a client sent, escaped and cut short for a message."""


@dataclass(frozen=True)
class Signature:
    """All of a model that decoding needs."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    carry: Mapping[str, str]
    """The outputs that a sequence keeps, and the inputs that they become."""


@dataclass(frozen=True)
class SequenceStep:
    id: int | str
    start: bool
    end: bool
    feeds_state: bool
    """Whether the request feeds every carried input. Such a client keeps the state itself."""


@dataclass(frozen=True)
class Question:
    id: str | None
    feeds: dict[str, Array]
    outputs: dict[str, bool]
    """Those that are wanted, and whether in binary."""
    sequence: SequenceStep | None


def datatype(dtype: DType) -> str:
    return dtype.name.upper().replace("FLOAT", "FP")


def check_servable(model: str, types: Mapping[str, TensorType]) -> None:
    for name, declared in types.items():
        if kind := container_of(declared) or (declared.dtype in NARROW and str(declared.dtype)):
            raise UnsupportedError(f"model {model!r} cannot be served, since {name!r} is of type {kind}")


def describe(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    """The protocol has no word for an unknown rank, which is given as one free axis."""
    return [
        {
            "name": name,
            "datatype": None if dtype is None else datatype(dtype),
            "shape": [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape],
        }
        for name, (dtype, shape) in types.items()
    ]


def json_bytes(body: bytearray, json_length: str | None) -> int:
    """How much of a request is JSON."""
    return len(_split(body, json_length)[0])


def json_elements(question: Question, outputs: Mapping[str, Array]) -> int:
    """How many numbers the answer has in JSON."""
    return sum(outputs[name].size for name, in_binary in question.outputs.items() if not in_binary)


def declared_json_elements(question: Question, signature: Signature) -> float:
    """Predicts `json_elements` before the run, from the declared shapes. Infinite if the feeds leave a size open."""
    named = {
        axis: size
        for name, feed in question.feeds.items()
        for axis, size in zip(signature.inputs[name].shape or (), feed.shape, strict=False)
        if isinstance(axis, str)
    }
    total = 0
    for shape in (signature.outputs[name].shape for name, in_binary in question.outputs.items() if not in_binary):
        sizes = [axis if isinstance(axis, int) else named.get(axis or "", -1) for axis in shape or ()]
        if shape is None or -1 in sizes:
            return math.inf
        total += math.prod(sizes)
    return total


def decode(body: bytearray, json_length: str | None, signature: Signature, most_elements: int) -> Question:
    text, binary = _split(body, json_length)
    request = parse_json(text) if text or json_length is None else _raw(signature, len(binary))
    feeds = {}
    for name, entry in _by_name(_field(request, "inputs", list, "the request"), signature.inputs, "input").items():
        dtype, what = signature.inputs[name].dtype, f"input {name!r}"
        assert dtype is not None
        if (given := _field(entry, "datatype", str, what)) != datatype(dtype):
            raise InputError(f"the datatype of {what} must be {datatype(dtype)} but is {shown(given)}")
        shape, parameters = _shape(entry, what, most_elements), _parameters(entry, what)
        if "binary_data_size" not in parameters:
            feeds[name] = _from_json(_field(entry, "data", list, what), shape, dtype, what)
        elif "data" in entry:
            raise InputError(f"{what} has both 'data' and 'binary_data_size'")
        else:
            size = _field(parameters, "binary_data_size", int, what)
            feeds[name], binary = _from_binary(binary, size, shape, dtype, what), binary[size:]
    if binary:
        raise InputError(f"the body has {len(binary):,} bytes that belong to no input")
    identifier = None if request.get("id") is None else _field(request, "id", str, "the request")
    sequence = None
    if signature.carry:
        sequence = _sequence(request, feeds.keys() >= set(signature.carry.values()))
    elif len(feeds) < len(signature.inputs) and _parameters(request, "the request").get("sequence_id"):
        raise InputError("inputs are missing, and this model's sequences keep none. Start the server with --carry.")
    kept = signature.carry if sequence and not sequence.feeds_state else {}
    outputs = {name: x for name, x in signature.outputs.items() if name not in kept}
    return Question(identifier, feeds, _wanted(request, outputs), sequence)


def encode(model: str, question: Question, outputs: Mapping[str, Array]) -> tuple[bytes, dict[str, str]]:
    """The body of the answer, and its headers."""
    entries, parts = [], []
    for name, in_binary in question.outputs.items():
        array = outputs[name]
        entry: dict[str, Any] = {"name": name, "datatype": datatype(array.dtype), "shape": array.shape}
        if in_binary:
            parts.append(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
            entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            entries.append(entry | {"data": array.ravel().tolist()})
    answer = {"model_name": model, "model_version": VERSION, "outputs": entries}
    text = json.dumps(answer if question.id is None else answer | {"id": question.id}, separators=(",", ":")).encode()
    if not parts:
        return text, {"Content-Type": "application/json"}
    return b"".join([text, *parts]), {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}


def _split(body: bytearray, json_length: str | None) -> tuple[memoryview, memoryview]:
    if json_length is None:
        end = len(body)
    elif not json_length.isdecimal() or len(json_length) > 20 or (end := int(json_length)) > len(body):
        raise InputError(f"{JSON_LENGTH} must be from 0 to the body's {len(body)}, but is {shown(json_length)}")
    return memoryview(body)[:end], memoryview(body)[end:]


def parse_json(text: memoryview) -> Any:
    try:
        return json.loads(str(text, "utf-8-sig"))
    except RecursionError:
        raise InputError("the request's JSON nests too deeply") from None
    except ValueError as error:
        raise InputError(f"the request is not JSON: {error}") from None


def _raw(signature: Signature, size: int) -> dict[str, Any]:
    """The JSON that a body of nothing but one tensor stands for."""
    entries = describe(signature.inputs)
    if len(entries) != 1 or entries[0]["shape"].count(-1) > 1:
        raise InputError("a request with no JSON needs a model with one input, which has at most one free axis")
    (entry,), ((dtype, _),) = entries, signature.inputs.values()
    free = size // max(np.dtype(dtype).itemsize * abs(math.prod(entry["shape"])), 1)
    entry |= {"shape": [free if n < 0 else n for n in entry["shape"]], "parameters": {"binary_data_size": size}}
    return {"inputs": [entry], "parameters": {"binary_data_output": True}}


def _field(holder: object, key: str, kind: type[T], what: str, default: T | None = None) -> T:
    if not isinstance(holder, dict):
        raise InputError(f"{what} must be an object but is {shown(holder)}")
    if (value := default if holder.get(key) is None else holder[key]) is None:
        raise InputError(f"{what} has no {key!r}")
    if type(value) is not kind:
        raise InputError(f"{key!r} of {what} must be {KINDS[kind]} but is {shown(value)}")
    return value


def _parameters(holder: object, what: str) -> dict[str, Any]:
    parameters = _field(holder, "parameters", dict, what, {})
    if unsupported := _OTHER_EXTENSIONS.intersection(parameters):
        raise InputError(f"{what} asks for {min(unsupported)!r}, an extension that this server does not have")
    return parameters


def _by_name(entries: list[Any], known: Mapping[str, TensorType], kind: str) -> dict[str, Any]:
    named = {}
    for entry in entries:
        if (name := _field(entry, "name", str, f"an {kind}")) not in known:
            raise InputError(f"there is no {kind} {shown(name)}. The {kind}s are {list(known)}.")
        if name in named:
            raise InputError(f"{kind} {name!r} is given twice")
        named[name] = entry
    return named


def _sequence(request: object, feeds_state: bool) -> SequenceStep | None:
    """As in Triton, an id of 0 or "" means none."""
    parameters = _parameters(request, "the request")
    if unknown := [key for key in parameters if key.lower().startswith("sequence") and key not in _SEQUENCE_KEYS]:
        raise InputError(f"there is no parameter {shown(unknown[0])}. Those of a sequence are {list(_SEQUENCE_KEYS)}.")
    start, end = (_field(parameters, key, bool, "the request", False) for key in ("sequence_start", "sequence_end"))
    key = parameters.get("sequence_id", 0)
    if not ((type(key) is int and 0 <= key < 2**64) or (type(key) is str and len(key) <= LONGEST_SEQUENCE_ID)):
        raise InputError(
            f"'sequence_id' must be an unsigned 64-bit number or up to {LONGEST_SEQUENCE_ID} characters, "
            f"but is {shown(key)}"
        )
    if not key and (start or end):
        raise InputError("'sequence_start' and 'sequence_end' need a 'sequence_id' that is neither 0 nor empty")
    return SequenceStep(key, start, end, feeds_state) if key else None


def _wanted(request: object, outputs: Mapping[str, TensorType]) -> dict[str, bool]:
    default = _field(_parameters(request, "the request"), "binary_data_output", bool, "the request", False)
    entries = _by_name(_field(request, "outputs", list, "the request", []), outputs, "output")
    return {
        name: _field(_parameters(entry, f"output {name!r}"), "binary_data", bool, f"output {name!r}", default)
        for name, entry in entries.items()
    } or dict.fromkeys(outputs, default)


def _shape(entry: object, what: str, most_elements: int) -> tuple[int, ...]:
    shape = _field(entry, "shape", list, what)
    if len(shape) > MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise InputError(f"the shape of {what} must be up to {MOST_AXES} numbers from 0 up, but is {shown(shape)}")
    # An axis of 0 would let the others be vast at no cost to the client, and a result might have only those.
    if math.prod(filter(None, shape)) > most_elements:
        raise InputError(f"the shape of {what}, {shown(shape)}, is larger than a request may be")
    return tuple(shape)


def _from_json(data: list[Any], shape: tuple[int, ...], dtype: DType, what: str) -> Array:
    """It is flat, or nested as the shape is."""
    for size in shape[1:] if data and type(data[0]) is list else ():
        if not all(type(part) is list and len(part) == size for part in data):
            raise InputError(f"the data of {what} is neither flat nor nested as its shape {list(shape)} is")
        data = [element for part in data for element in part]
    if len(data) != math.prod(shape):
        raise InputError(f"{what} has {len(data):,} values, but its shape {list(shape)} needs {math.prod(shape):,}")
    allowed = _ELEMENTS[dtype.kind]
    if not allowed.issuperset(map(type, data)):
        wrong = next(element for element in data if type(element) not in allowed)
        raise InputError(f"{what} is {datatype(dtype)}, but its data holds {shown(wrong)}")
    try:
        with np.errstate(over="ignore"):
            return np.array(data, dtype).reshape(shape)
    except OverflowError:
        raise InputError(f"{what} holds a value that is out of the range of {datatype(dtype)}") from None


def _from_binary(binary: memoryview, size: int, shape: tuple[int, ...], dtype: DType, what: str) -> Array:
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{what} has {shown(size)} bytes, but {datatype(dtype)} {list(shape)} needs {needed}")
    if size > len(binary):
        raise InputError(f"{what} has {size} bytes, but the body has only {len(binary)} left after {JSON_LENGTH}")
    stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")  # Kernels count on a bool being 0 or 1.
    return np.frombuffer(binary[:size], stored).astype(dtype).reshape(shape)
