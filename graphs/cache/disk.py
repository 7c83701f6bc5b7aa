"""The cache on disk. Any entry may be missing, and is then made again.

Each kind has a subfolder of its own, with a bound in bytes. An entry is one file, replaced atomically, so processes
need no lock. It starts with a checksum of its key and its contents, so one that is damaged counts as missing. A
converted model is instead a `.lahar` file, which has checksums of its own.

Entries hold models' weights, and kernels that a device will run. So a subfolder is used only if it is the user's own,
and is closed to everyone else.
"""

import hashlib
import logging
import os
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from lahar.graphs.cache.atomic import replacing
from lahar.graphs.errors import FormatError

T = TypeVar("T")

MIB = 1 << 20

BOUNDS = {
    "digests": 16 * MIB,
    "graphs": 512 * MIB,
    "kernels": 256 * MIB,
    "models": 65536 * MIB,
    "pipelines": 256 * MIB,
    "plans": 512 * MIB,
    "programs": 256 * MIB,
    "repositories": 16 * MIB,
    "tuning": 16 * MIB,
    "weights": 8192 * MIB,
}

SLACK = 16
"""Evicting frees this part of the bound beyond what is needed, so that most writes need not list the folder."""

LEFT_FREE = 1024 * MIB
"""The cache leaves this much of its disk to others, or a tenth of a small disk."""

ABANDONED = 600
"""Seconds without a write, after which a half-written entry is taken for that of a process that was killed."""

CHECKSUM_BYTES = 4

_ENTRY = re.compile(r"[0-9a-f]{32}\.entry|\.[0-9a-f]{32}\.partial")

_room: dict[Path, int] = {}
"""How much this process may still write to each subfolder before it looks again."""

_UNREADABLE = "an entry of Lahar's cache could not be read, and is made again"
_logged: set[str] = set()

logger = logging.getLogger("lahar")


def digest(*parts: bytes | memoryview) -> bytes:
    summed = hashlib.sha256()
    for part in parts:
        summed.update(part)
    return summed.digest()


def has(subfolder: str, key: str) -> bool:
    with suppress(OSError):
        return path_of(subfolder, key).exists()
    return False


def read(subfolder: str, key: str, into: memoryview | None = None) -> memoryview | None:
    """Returns the entry's contents, or None if it is missing, unreadable or damaged.

    `into` takes an entry of just its size, and may hold anything after a failure.
    """
    found = None
    with suppress(OSError), open(path := path_of(subfolder, key), "rb") as file:
        checksum, size = file.read(CHECKSUM_BYTES), os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
        most = max(size, 0) if size <= BOUNDS[subfolder] else 0  # A file of any size may have taken an entry's place.
        data = memoryview(file.read(most)) if into is None else into[: file.readinto(into)]
        if checksum == _checksum(key, data) and size == len(data if into is None else into):
            found = data
            os.utime(path)  # Eviction takes what has gone longest unused.
        else:
            _log_once(_UNREADABLE, ValueError("its checksum or its size is wrong"))
            file.close()
            path.unlink()
    return found


def load(subfolder: str, key: str, parse: Callable[[memoryview], T]) -> T | None:
    """Returns what `parse` makes of the entry. One that it fails on counts as missing too, whatever its checksum."""
    if (data := read(subfolder, key)) is None:
        return None
    try:
        return parse(data)
    except Exception as error:
        _log_once(_UNREADABLE, error)
        with suppress(OSError):
            path_of(subfolder, key).unlink()
        return None


def write(subfolder: str, key: str, contents: bytes | memoryview) -> None:
    """Stores an entry, unless it would take half the bound. Raises FormatError if the cache cannot be written."""
    if (size := CHECKSUM_BYTES + len(contents)) <= BOUNDS[subfolder] // 2:
        with replacing(make_room(subfolder, key, size), durable=False, permissions=0o600) as file:
            file.writelines([_checksum(key, contents), contents])


def make_room(subfolder: str, key: str, size: int) -> Path:
    """Evicts what an entry of this size must displace, and returns its path. Raises FormatError as `write` does."""
    bound = BOUNDS[subfolder]
    try:
        total, _, free = shutil.disk_usage((path := path_of(subfolder, key)).parent)
        if size > MIB and free - size < min(LEFT_FREE, total // 10):
            raise OSError("its disk is nearly full")
    except OSError as error:
        raise FormatError(f"cannot write to the cache: {error}") from error
    with suppress(OSError):
        if _room.get(path.parent, 0) < size:
            _evict(subfolder, bound - size - bound // SLACK)
            _room[path.parent] = size + bound // SLACK
        _room[path.parent] -= size
    return path


def keep(subfolder: str, key: str, contents: bytes | memoryview) -> None:
    """Stores an entry and only logs a failure, for contents that only save time."""
    with optional_write():
        if folder():
            write(subfolder, key, contents)


@contextmanager
def optional_write() -> Iterator[None]:
    """For making and storing an entry that nobody waits for. The first failure in a process is logged."""
    try:
        yield
    except Exception as error:
        _log_once("an entry of Lahar's cache could not be written, so the next start will be slower", error)


def _log_once(problem: str, error: Exception) -> None:
    if problem not in _logged:
        _logged.add(problem)
        logger.warning("%s (%s: %.300s)", problem, type(error).__name__, error)


def folder() -> Path | None:
    """Returns the cache's folder, after making it if need be, or None if the cache is turned off."""
    if (chosen := os.environ.get("LAHAR_CACHE")) == "off":
        return None
    if not chosen:
        return _private(platformdirs.user_cache_path("lahar", appauthor=False))
    Path(chosen).mkdir(0o700, parents=True, exist_ok=True)  # One that exists may have other uses, so it keeps its mode.
    return Path(chosen)


def entries(subfolder: str) -> dict[Path, os.stat_result]:
    """A subfolder's entries, and what a killed process has left half written. It may hold others' files too."""
    found = {}
    if (root := folder()) and (root / subfolder).is_dir():
        for path in (root / subfolder).iterdir():
            with suppress(FileNotFoundError):  # Another process may be evicting.
                if _ENTRY.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found[path] = status
    return found


def remove_abandoned(subfolder: str) -> None:
    """Deletes what killed processes left half written. Eviction does too, but only once the subfolder is full."""
    with suppress(OSError):
        for path, status in entries(subfolder).items():
            if path.suffix == ".partial" and status.st_mtime < time.time() - ABANDONED:
                path.unlink(missing_ok=True)


def _checksum(key: str, contents: bytes | memoryview) -> bytes:
    return zlib.crc32(contents, zlib.crc32(key.encode())).to_bytes(CHECKSUM_BYTES)


def path_of(subfolder: str, key: str) -> Path:
    """Returns where an entry lies. Raises OSError if the subfolder cannot be used."""
    if (root := folder()) is None:
        raise OSError("LAHAR_CACHE is 'off'")
    return _private(root / subfolder) / f"{digest(key.encode()).hex()[:32]}.entry"


def _private(path: Path) -> Path:
    """Makes a folder that only this user can enter, or closes one of theirs that others could."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        if (status := path.stat()).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        if status.st_mode & 0o077:
            path.chmod(0o700)
    return path


def _evict(subfolder: str, room: int) -> None:
    """Deletes the oldest entries until the rest fit."""
    for path, status in sorted(entries(subfolder).items(), key=lambda entry: -entry[1].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
