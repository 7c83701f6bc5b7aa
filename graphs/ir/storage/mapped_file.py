"""Weights that stay in their file, and that are never read from it once it has changed.

A large file is mapped, so that its weights are ordinary arrays which take no memory. But Lahar only makes views of
those arrays, and never reads through the mapping: a file that was written over would give other weights, and one that
was cut short would end the process. Whatever needs the contents calls one of the functions here. Those read the file,
and then check that it is still the one that was loaded.

The file's times usually prove that. Where a write could leave them as they are (`stamps.py`), each block of the file is
hashed when it is mapped, and again when it is read.
"""

import hashlib
import mmap
import os
import sys
import time
import weakref
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lahar.graphs.errors import FormatError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.storage import stamps
from lahar.graphs.ir.storage.immutable import Sealed, SealedArray, owners
from lahar.graphs.threads import for_each

SMALLEST_MAPPING = 64 << 10
"""A smaller file is not worth the two file descriptors that a mapping holds."""

BLOCK_BYTES = 16 << 10
"""What one hash covers, and so the least that is read of a hashed file."""

PIECE_BYTES = 256 * BLOCK_BYTES


class _FileCopy(SealedArray):
    """All of a mapped file, in memory."""

    stamp: str
    address: int


class MappedFile(Sealed, mmap.mmap):
    """A read-only mapping of a file, which remembers enough to tell whether the file has changed since."""

    stamp: str
    """Text that identifies the file's contents, in any process."""
    address: int
    is_doubtful = False
    """Whether the file was moved or relabelled, which could hide a write. Later reads must stay out of the cache."""
    path: Path
    _descriptor: int
    _status: os.stat_result
    _samples: bytes
    _hashes: list[bytes] | None = None
    """One for each block, if the file's times cannot be trusted."""

    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            trusts_times = stamps.times_show_writes(file.fileno())
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self.path, self._descriptor = path.resolve(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status, self.address = os.fstat(self._descriptor), _address(np.frombuffer(self, np.uint8))
        if trusts_times:  # They move in ticks, so a change would not show if it came in the same tick as the last.
            time.sleep(min(max(self._status.st_ctime + 0.02 - time.time(), 0), 0.02))
        self._samples = self._sample()
        if trusts_times and (stamp := stamps.stamp_of(self._status)):
            self.stamp = f"{stamp} {zlib.crc32(self._samples)}"
        else:
            self._hashes = self._hash_blocks()
            self.stamp = hashlib.sha256(b"".join(self._hashes)).hexdigest()
        return self

    def read_unchanged(self, start: int, size: int) -> Array:
        """Returns a read-only copy of some bytes, as they were when the file was mapped. Raises FormatError if not."""
        block = BLOCK_BYTES if self._hashes else 1
        low, high = start // block * block, min(-(-(start + size) // block) * block, len(self))
        self._read_blocks(low, data := SealedArray(high - low, np.uint8))
        self.check()
        data.flags.writeable = False
        return data[start - low :][:size]

    def read_whole(self) -> memoryview:
        """Returns a read-only copy of the file, which keeps its stamp."""
        data = _FileCopy(len(self), np.uint8)
        self._for_each_piece(lambda start: self._read_blocks(start, data[start : start + PIECE_BYTES]))
        self.check()
        data.stamp, data.address, data.flags.writeable = self.stamp, _address(data), False
        return data.data

    def check(self) -> None:
        """Raises FormatError if the file's times show a write. Moving, deleting or protecting it is harmless."""
        then, now = self._status, os.fstat(self._descriptor)
        same = (now.st_size, now.st_mtime_ns) == (len(self), then.st_mtime_ns)
        if same and now.st_ctime_ns != then.st_ctime_ns:  # A copy that keeps the date shows only in this time.
            relabelled = any(getattr(now, x) != getattr(then, x) for x in ("st_nlink", "st_mode", "st_uid", "st_gid"))
            moved = not (self.path.exists() and os.path.samestat(self.path.stat(), now))
            same, self.is_doubtful = (relabelled or moved) and self._sample() == self._samples, True
        if not same:
            raise self._changed()
        self._status = now

    def _changed(self) -> FormatError:
        return FormatError(f"{str(self.path)!r} has changed since its weights were loaded. Load the model again.")

    def _sample(self) -> bytes:
        starts = range(0, len(self) - 256, len(self) // 64)
        return b"".join(self._read_unchecked(start, np.zeros(256, np.uint8)).data for start in starts)

    def _hash_blocks(self) -> list[bytes]:
        by_piece = dict[int, list[bytes]]()

        def hash_piece(start: int) -> None:
            piece = np.zeros(min(PIECE_BYTES, len(self) - start), np.uint8)
            by_piece[start] = _hashes_of(self._read_unchecked(start, piece))

        self._for_each_piece(hash_piece)
        return [digest for start in sorted(by_piece) for digest in by_piece[start]]

    def _for_each_piece(self, work: Callable[[int], object]) -> None:
        starts = range(0, len(self), PIECE_BYTES)
        for_each(work, starts, min(len(starts) // 2, 4))

    def _read_blocks(self, start: int, data: Array) -> None:
        """Fills `data`, and compares it with the hashes if there are any. It must then be whole blocks."""
        self._read_unchecked(start, data)
        if self._hashes:
            found, first = _hashes_of(data), start // BLOCK_BYTES
            if found != self._hashes[first : first + len(found)]:
                raise self._changed()

    def _read_unchecked(self, start: int, data: Array) -> Array:
        size, done = len(data), 0
        if sys.platform == "win32":  # It has no `preadv`, and lets nobody cut a mapped file short.
            data[:] = np.frombuffer(self, np.uint8, size, start)
        else:
            while done < size and (count := os.preadv(self._descriptor, [data.data[done:][: 1 << 30]], start + done)):
                done += count
        return data


def _hashes_of(data: Array) -> list[bytes]:
    return [hashlib.sha256(data.data[at : at + BLOCK_BYTES]).digest() for at in range(0, len(data), BLOCK_BYTES)]


def file_contents(path: Path, *, may_map: bool = True) -> memoryview:
    """Returns a file's bytes, read-only. A large file is mapped."""
    status = path.stat()
    if may_map and status.st_size >= SMALLEST_MAPPING:
        return memoryview(MappedFile(path))
    with path.open("rb") as file:
        return memoryview(file.read(status.st_size))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def file_of(array: Array) -> MappedFile | None:
    """Returns the mapping that an array is a view of, if there is one."""
    for owner in owners(array):
        if isinstance(owner, MappedFile):
            return owner
    return None


def is_doubtful(array: Array) -> bool:
    """Whether the array is mapped from a file that was moved or relabelled, which could hide a write."""
    return (file := file_of(array)) is not None and file.is_doubtful


def place_in_file(array: Array) -> tuple[str, int] | None:
    """If an array's bytes are a stretch of a mapped file or of its copy, returns the file's stamp and their offset."""
    for owner in owners(array) if array.flags.c_contiguous and array.size else ():
        if isinstance(owner, MappedFile | _FileCopy) and (stamp := getattr(owner, "stamp", None)):
            return stamp, _address(array) - owner.address
    return None


def is_readable(array: Array) -> bool:
    """Whether an array can still be read, which it cannot if it is mapped from a file that has changed."""
    try:
        if file := file_of(array):
            file.check()
    except FormatError:
        return False
    return True


def in_memory(array: Array) -> Array:
    """Returns the array itself or, if it is mapped, a read-only copy with the same strides."""
    if (file := file_of(array)) is None or not array.size:
        return array
    (low, high), start = byte_bounds(array), file.address
    data = file.read_unchanged(low - start, high - low)
    return np.ndarray(array.shape, array.dtype, data, _address(array) - low, array.strides)


class ReadOnAccess(UserDict[str, Any]):
    """A dict for users, which gives a copy of any mapped array in it. `data` has the mapped ones."""

    def __getitem__(self, key: str) -> Any:
        return in_memory(value) if isinstance(value := self.data[key], np.ndarray) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> Self:
        return type(self)(self.data)


def bytes_of(data: memoryview) -> bytes:
    return in_memory(np.asarray(data)).tobytes()


def copy_into(destination: Array, array: Array) -> None:
    """Copies between arrays of one shape. A mapped one is read in pieces, so that it is never in memory as a whole."""
    low, high = byte_bounds(array)
    if high - low <= PIECE_BYTES or file_of(array) is None:
        np.copyto(destination, in_memory(array))
        return
    axis = max(range(array.ndim), key=lambda axis: abs(array.strides[axis]) * (array.shape[axis] - 1))
    for halves in zip(np.array_split(destination, 2, axis), np.array_split(array, 2, axis), strict=True):
        copy_into(*halves)


def pieces(array: Array) -> Iterator[memoryview]:
    """Yields an array's bytes in row-major order, a few megabytes at a time."""
    data = (array if array.flags.c_contiguous else in_memory(array)).ravel().view(np.uint8)
    return (in_memory(data[start : start + PIECE_BYTES]).data for start in range(0, data.size, PIECE_BYTES))
