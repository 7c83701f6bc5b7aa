"""Reads msgpack in memory that is bounded by the data's length, whatever sizes the data declares."""

from typing import Any

import msgpack


def unpack(data: bytes | memoryview) -> Any:
    """Lists become tuples. Skipping builds nothing, so lists that declare more items than follow are never made."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    unpacker.skip()
    return msgpack.unpackb(data, use_list=False)
