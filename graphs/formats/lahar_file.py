"""The `.lahar` container: framing, checksums and mapping. docs/format.md specifies it."""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import msgpack
import numpy as np

from lahar.graphs.cache.atomic import replacing
from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.errors import FormatError, GraphError, InputError
from lahar.graphs.formats.description import describe_graph, rebuild_graph
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.layers import nested_layers
from lahar.graphs.ir.storage.mapped_file import bytes_of, file_of, in_memory, pieces
from lahar.graphs.model.graph import Graph

MAGIC = msgpack.packb("lahar")
VERSION = 2
"""The newest. A graph is written in the oldest that holds it, so that older releases open as much as they can."""
ALIGNMENT = 64
CHUNK_BYTES = (1 << 31) - ALIGNMENT
"""Some msgpack libraries keep lengths in signed 32-bit integers."""
LARGEST_DESCRIPTION = 64 << 20

_ARRAY_OF_3, _BIN8, _BIN32, _UINT32 = b"\x93", b"\xc4", b"\xc6", b"\xce"
_PREAMBLE = len(MAGIC) + 10


def _uint32(number: int) -> bytes:
    return _UINT32 + struct.pack(">I", number)


def _frame(position: int, data: Array) -> bytes:
    """What stands before a chunk's data, if that starts at `position`: [checksum, padding, data]."""
    padding = -(position + 13) % ALIGNMENT
    filler = _BIN8 + bytes([padding]) + bytes(padding)
    checksum = reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces(data), 0)
    return _ARRAY_OF_3 + _uint32(checksum) + filler + _BIN32 + struct.pack(">I", len(data))


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes a `.lahar` file. Whatever happens, the path holds either its old contents or all of the new.

    It refuses a path that ends in `.onnx`, and a file of another format that the graph's weights lie in.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"save takes a lahar.Graph and then a path, but was given a {type(graph).__name__} first")
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"save takes a path, but was given a {type(path).__name__}")
    if _belongs_to_onnx(graph, name := os.fsdecode(path)):
        raise InputError(
            f"this writes a .lahar file, and will not put it in the place of {name!r}. Choose another name"
        )
    with replacing(path) as file:
        file.writelines(_pieces(graph))


def _belongs_to_onnx(graph: Graph, path: str) -> bool:
    """Whether a path is named as an ONNX model is, or has this graph's weights and is no `.lahar` file."""
    target = Path(os.path.realpath(path))
    if ".onnx" in (Path(path).suffix.lower(), target.suffix.lower()):
        return True
    files = (file_of(x.attributes["value"]) for x in nested_layers(graph) if x.is_a("Constant"))
    if not (any(file and file.path == target for file in files) and target.is_file()):
        return False
    with target.open("rb") as existing:
        return not resembles(existing.read(len(MAGIC)))


def to_bytes(graph: Graph) -> bytes:
    """What `save` would write."""
    return b"".join(_pieces(graph))


def _pieces(graph: Graph) -> Iterator[bytes | memoryview]:
    description, arrays, version = describe_graph(graph)
    packed = msgpack.packb(description)
    if len(packed) > LARGEST_DESCRIPTION:
        raise FormatError(f"the graph takes {len(packed):,} bytes, weights aside; the limit is {LARGEST_DESCRIPTION:,}")
    head = MAGIC + _uint32(version) + _uint32(len(packed)) + packed
    yield head + _uint32(zlib.crc32(head))
    position = len(head) + 5
    for array in arrays:
        array = array if array.flags.c_contiguous else in_memory(array)
        data = (array if array.dtype.isnative else array.byteswap()).ravel().view(np.uint8)
        for start in range(0, data.size, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            yield (frame := _frame(position, chunk))
            yield from pieces(chunk)
            position += len(frame) + len(chunk)


def resembles(start: bytes) -> bool:
    """Whether a file begins as a `.lahar` file does, give or take a damaged byte."""
    return sum(a != b for a, b in zip(start, MAGIC, strict=False)) <= (len(start) >= len(MAGIC))


def read(data: memoryview) -> Graph:
    """The graph's weights are views of `data`."""
    _need(data, _PREAMBLE)
    magic, first, version, second, length = struct.unpack_from(f">{len(MAGIC)}scIcI", bytes_of(data[:_PREAMBLE]))
    if (magic, first) == (MAGIC, _UINT32) and version > VERSION:
        raise FormatError(f"it has format version {version}, and this Lahar reads up to {VERSION}. Upgrade Lahar")
    if (magic, first, second) != (MAGIC, _UINT32, _UINT32) or not version:
        raise FormatError("its first bytes are damaged")
    if length > LARGEST_DESCRIPTION:
        raise FormatError(f"it declares a graph of {length:,} bytes; the limit is {LARGEST_DESCRIPTION:,}")
    end = _PREAMBLE + length
    _need(data, end + 5)
    head = bytes_of(data[:end])
    if bytes_of(data[end : end + 5]) != _uint32(zlib.crc32(head)):
        raise FormatError("its graph is damaged: the checksum does not match")

    position = end + 5

    def next_array(dtype: DType, shape: tuple[int, ...]) -> Array:
        nonlocal position
        size, chunks = math.prod(shape) * dtype.itemsize, []
        _need(data, position + size)
        for start in range(0, size, CHUNK_BYTES):
            begin = position + 13 + -(position + 13) % ALIGNMENT
            _need(data, stop := begin + min(CHUNK_BYTES, size - start))
            chunks.append(np.asarray(data[begin:stop]))
            if bytes_of(data[position:begin]) != _frame(position, chunks[-1]):
                raise FormatError(f"the weights at byte {position:,} are damaged: the checksum does not match")
            position = stop
        return np.frombuffer(
            chunks[0] if len(chunks) == 1 else b"".join(in_memory(x).data for x in chunks), dtype
        ).reshape(shape)

    try:
        graph = rebuild_graph(unpack(head[_PREAMBLE:]), next_array)
    except msgpack.StackError:
        raise FormatError("its graph nests too deep") from None
    except (msgpack.UnpackException, ValueError, TypeError, GraphError) as error:
        raise FormatError(f"its graph is malformed: {error!s:.500}") from None
    if position != len(data):
        raise FormatError(f"it has {len(data) - position:,} bytes too many at its end")
    return graph


def _need(data: memoryview, size: int) -> None:
    if len(data) < size:
        raise FormatError(f"it is cut short: it has {len(data):,} bytes, but declares at least {size:,}")
