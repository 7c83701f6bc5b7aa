"""Arrays that cannot change under a graph: copies that nobody can write, and weights that stay in their file.

A large file is mapped, so that its weights are ordinary arrays which take no memory. But Lahar only makes views of
those arrays, and never reads through the mapping: a file that was written over would give other weights, and one that
was cut short would end the process. Whatever needs the contents calls one of the functions here. Those read the file,
and then check that it is still the one that was loaded.

    immutable   nothing in this process can write it
    editable    its owner, or a process that has its file open for writing, could change it unnoticed
    doubtful    its file has been moved or relabelled since it was loaded, which could hide a write
    stamp       tells a later process, without reading, that a file is the same
"""

import mmap
import os
import re
import signal
import sys
import time
import weakref
import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lahar.graphs.errors import FormatError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.threads import for_each

SMALLEST_MAPPING = 64 << 10
"""A smaller file is not worth the two file descriptors that a mapping holds."""

PIECE_BYTES = 4 << 20

MOUNTS = Path("/proc/self/mountinfo")


class _Private(np.ndarray[Any, Any]):
    """Memory that only this file writes, and only once. Others get views, which NumPy refuses to make writeable."""


class _FileCopy(_Private):
    """All of a mapped file, in memory."""

    stamp: str | None
    address: int


def stamp_of(status: os.stat_result) -> str | None:
    """What recognises a file without reading it, as in git's index. Any write changes the time that nobody can set.

    Windows does not give that time, and a file system whose times are coarse, such as FAT, may not keep it.
    """
    if sys.platform == "win32" or not (status.st_ino and status.st_ctime_ns % 10**7):
        return None
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _has_writer(descriptor: int) -> bool:
    """Whether a process has the file open for writing. What that writes through a mapping need not change the times.

    Linux tells, by refusing a lease for reading.
    """
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # A writer who came now would otherwise end us.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not _is_on_a_network(descriptor)
    return False


def _is_on_a_network(descriptor: int) -> bool:
    """NFS and SMB refuse a lease whenever their server has not granted one, so their refusal tells nothing."""
    device = os.fstat(descriptor).st_dev
    mount = rb"^\d+ \d+ %d:%d .* - (nfs4?|cifs|smb3) " % (os.major(device), os.minor(device))
    with suppress(OSError):
        return re.search(mount, MOUNTS.read_bytes(), re.MULTILINE) is not None
    return False


class MappedFile(mmap.mmap):
    """A read-only mapping, which remembers how its file was."""

    stamp: str | None
    """Equal, in any process, only for the same contents."""
    address: int
    had_writer: bool
    """Whether it was open for writing when it was mapped. `check` may then miss a change."""
    is_doubtful = False
    """Whether `check` has once had only samples to go by. What is read from then on must stay out of the cache."""
    _path: Path
    _descriptor: int
    _status: os.stat_result
    _samples: bytes

    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            had_writer = _has_writer(file.fileno())
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self._path, self._descriptor = path.resolve(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status = os.fstat(self._descriptor)
        # A file's times move in ticks, so a change would not show if it came in the same tick as the last.
        tick = 0.02 if self._status.st_ctime_ns % 10**9 else 2
        time.sleep(min(max(self._status.st_ctime + tick - time.time(), 0), tick))
        self._samples, self.address = self._sample(), _address(np.frombuffer(self, np.uint8))
        self.had_writer, stamp = had_writer, None if had_writer else stamp_of(self._status)
        self.stamp = stamp and f"{stamp} {zlib.crc32(self._samples)}"
        return self

    def read_unchanged(self, start: int, size: int) -> Array:
        data = self._read(start, _Private(size, np.uint8))
        self.check()
        return data

    def read_whole(self) -> memoryview:
        """A read-only copy, which keeps the stamp."""
        data, starts = _FileCopy(len(self), np.uint8), range(0, len(self), PIECE_BYTES)
        for_each(lambda start: self._read(start, data[start : start + PIECE_BYTES]), starts, min(len(starts) // 2, 4))
        self.check()
        data.stamp, data.address, data.flags.writeable = self.stamp, _address(data), False
        return data.data

    def check(self) -> None:
        """Raises FormatError if the file may have other contents. Moving, deleting or protecting it is harmless."""
        then, now = self._status, os.fstat(self._descriptor)
        same = (now.st_size, now.st_mtime_ns) == (len(self), then.st_mtime_ns)
        if same and now.st_ctime_ns != then.st_ctime_ns:  # A copy that keeps the date shows only in this time.
            relabelled = any(getattr(now, x) != getattr(then, x) for x in ("st_nlink", "st_mode", "st_uid", "st_gid"))
            moved = not (self._path.exists() and os.path.samestat(self._path.stat(), now))
            same, self.is_doubtful = (relabelled or moved) and self._sample() == self._samples, True
        if not same:
            raise FormatError(f"{str(self._path)!r} has changed since its weights were loaded. Load the model again.")
        self._status = now

    def _sample(self) -> bytes:
        starts = range(0, len(self) - 256, len(self) // 64)
        return b"".join(self._read(start, np.zeros(256, np.uint8)).data for start in starts)

    def _read(self, start: int, data: Array) -> Array:
        size, done = len(data), 0
        if sys.platform == "win32":  # It has no `preadv`, and lets nobody cut a mapped file short.
            data[:] = np.frombuffer(self, np.uint8, size, start)
        else:
            while done < size and (count := os.preadv(self._descriptor, [data.data[done:][: 1 << 30]], start + done)):
                done += count
        return data


def file_contents(path: Path, *, may_map: bool = True) -> memoryview:
    """A file's bytes, read-only. They are mapped if the file is large."""
    status = path.stat()
    if may_map and status.st_size >= SMALLEST_MAPPING:
        return memoryview(MappedFile(path))
    with path.open("rb") as file:
        return memoryview(file.read(status.st_size))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _owners(array: Array) -> Iterator[Any]:
    """The array, what it is a view of, and so on down to the object that has the memory."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _is_writeable(owner: Any) -> bool:
    return (
        owner.flags.writeable if isinstance(owner, np.ndarray) else isinstance(owner, memoryview) and not owner.readonly
    )


def is_immutable(array: Array) -> bool:
    """Whether its contents can never be seen to change. A flag is not enough, since its owner can set that back."""
    owners = list(_owners(array))
    return isinstance(owners[-1], bytes | MappedFile | _Private) and not any(map(_is_writeable, owners))


def is_editable(array: Array) -> bool:
    """Whether somebody could change its contents unnoticed: its owner, or a process that has its file open to write."""
    return not is_immutable(array) or ((file := file_of(array)) is not None and file.had_writer)


def is_doubtful(array: Array) -> bool:
    """Whether it is mapped from a file that was moved or relabelled, which could hide that it was also written."""
    return (file := file_of(array)) is not None and file.is_doubtful


def immutable(array: Array) -> Array:
    """The array if it cannot change, and otherwise a copy that cannot."""
    if is_immutable(array):
        return array
    copy = _Private(array.shape, array.dtype)
    copy[...], copy.flags.writeable = array, False
    return np.asarray(copy)


def frozen(array: Array) -> Array:
    """The array, or a copy if it or any array beneath it is writeable."""
    return immutable(array) if any(map(_is_writeable, _owners(array))) else array


def file_of(array: Array) -> MappedFile | None:
    """The mapping that an array is a view of, if there is one."""
    for owner in _owners(array):
        if isinstance(owner, MappedFile):
            return owner
    return None


def place_in_file(array: Array) -> tuple[str, int] | None:
    """If an array's bytes are a stretch of a file that has a stamp, that stamp and their offset."""
    for owner in _owners(array) if array.flags.c_contiguous and array.size else ():
        if isinstance(owner, MappedFile | _FileCopy) and (stamp := getattr(owner, "stamp", None)):
            return stamp, _address(array) - owner.address
    return None


def is_readable(array: Array) -> bool:
    """False if the array is mapped from a file that has changed."""
    try:
        if file := file_of(array):
            file.check()
    except FormatError:
        return False
    return True


def in_memory(array: Array) -> Array:
    """The array itself or, if it is mapped, a read-only copy with the same strides."""
    if (file := file_of(array)) is None or not array.size:
        return array
    (low, high), start = byte_bounds(array), file.address
    data = file.read_unchanged(low - start, high - low)
    data.flags.writeable = False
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
    """An array's bytes in row-major order, a few megabytes at a time."""
    data = (array if array.flags.c_contiguous else in_memory(array)).ravel().view(np.uint8)
    return (in_memory(data[start : start + PIECE_BYTES]).data for start in range(0, data.size, PIECE_BYTES))
