"""Takes the large weights out of an ONNX file's bytes before protobuf parses it, which would copy each three times.

It walks protobuf's wire format from the model to its graph, to that graph's initializers, to their raw data.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
"""Field numbers, of ModelProto, GraphProto and TensorProto."""

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
"""Wire types."""

SMALLEST = 4096
"""A smaller initializer stays where it is."""


def split_weights(data: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The model without those bytes, and each one's raw data by its place among the initializers.

    Raises DecodeError if the bytes are not protobuf.
    """
    model, weights, count = bytearray(), {}, 0
    for number, whole, contents in _fields(data):
        if number != GRAPH or contents is None:
            model += whole
            continue
        graph = bytearray()
        for number, whole, tensor in _fields(contents):
            if number == INITIALIZER and tensor is not None and len(tensor) >= SMALLEST:
                rest = bytearray()
                for number, part, raw in _fields(tensor):
                    if number == RAW_DATA and raw is not None:
                        weights[count] = raw
                    else:
                        rest += part
                graph += _delimited(INITIALIZER, rest)
                count += 1
            else:
                graph += whole
                count += number == INITIALIZER and tensor is not None
        model += _delimited(GRAPH, graph)
    return bytes(model), weights


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all its bytes, and its contents if it is delimited."""
    end = 0
    while end < len(message):
        key, position = _varint(message, start := end)
        if (kind := key & 7) in (VARINT, DELIMITED):
            value, position = _varint(message, position)
            end = position + value * (kind == DELIMITED)
        elif kind in (FIXED32, FIXED64):
            end = position + (4 if kind == FIXED32 else 8)
        else:
            raise DecodeError(f"there is no wire type {kind}")
        if end > len(message):
            raise DecodeError("a field runs past the end")
        yield key >> 3, message[start:end], message[position:end] if kind == DELIMITED else None


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[position : position + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, position + place + 1
    raise DecodeError("a number does not end")


def _delimited(number: int, contents: bytearray) -> bytes:
    """The length always takes five bytes, which protobuf allows."""
    length = [len(contents) >> 7 * place & 127 | 128 * (place < 4) for place in range(5)]
    return bytes([number << 3 | DELIMITED, *length]) + contents
