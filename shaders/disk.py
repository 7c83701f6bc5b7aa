"""The cache on disk. Any entry may be missing, and is then made again.

Each kind has a subfolder of its own, with a bound in bytes. An entry is one file, replaced atomically, so processes
need no lock. It starts with a checksum of its key and its contents, so one that is damaged counts as missing.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import platformdirs

from lahar.graphs.errors import FormatError
from lahar.graphs.formats.atomic import replacing
from lahar.graphs.ir.target import MIB

BOUNDS = {
    "kernels": 256 * MIB,
    "pipelines": 256 * MIB,
    "programs": 256 * MIB,
    "tuning": 16 * MIB,
    "weights": 2048 * MIB,
}

SLACK = 16
"""Evicting frees this part of the bound beyond what is needed, so that most writes need not list the folder."""

CHECKSUM_BYTES = 32

_room: dict[Path, int] = {}
"""How much this process may still write to each subfolder before it looks again."""


def digest(*parts: bytes | memoryview) -> bytes:
    summed = hashlib.sha256()
    for part in parts:
        summed.update(part)
    return summed.digest()


def source_digest(*packages: ModuleType) -> str:
    """A hash of some packages' code, for keys. Take it on import: an upgrade may replace the files under a process."""
    paths = sorted(path for package in packages for folder in package.__path__ for path in Path(folder).rglob("*.py"))
    return digest(*(path.read_bytes() for path in paths)).hex()


def has(subfolder: str, key: str) -> bool:
    return os.path.exists(_path(subfolder, key))


def read(subfolder: str, key: str) -> memoryview | None:
    """Returns the entry's contents, or None if it is missing, unreadable or damaged."""
    path, found = _path(subfolder, key), None
    with suppress(OSError):
        data = memoryview(path.read_bytes())
        if data[:CHECKSUM_BYTES] != digest(key.encode(), data[CHECKSUM_BYTES:]):
            path.unlink()
        else:
            found = data[CHECKSUM_BYTES:]
            os.utime(path)  # Eviction takes what has gone longest unused.
    return found


def write(subfolder: str, key: str, *contents: bytes | memoryview) -> None:
    """Stores an entry, unless it would take half the bound. Raises FormatError if the cache cannot be written."""
    path, bound, size = _path(subfolder, key), BOUNDS[subfolder], CHECKSUM_BYTES + sum(map(len, contents))
    if size > bound // 2:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if _room.get(path.parent, 0) < size:
            _evict(path.parent, bound - size - bound // SLACK)
            _room[path.parent] = size + bound // SLACK
        _room[path.parent] -= size
    with replacing(path, durable=False) as file:
        file.writelines([digest(key.encode(), *contents), *contents])


def keep(subfolder: str, key: str, *contents: bytes | memoryview) -> None:
    """Stores an entry and ignores a failure, for contents that only save time."""
    with suppress(FormatError):
        write(subfolder, key, *contents)


def folder() -> Path:
    return Path(os.environ.get("LAHAR_CACHE") or platformdirs.user_cache_dir("lahar", appauthor=False))


def _path(subfolder: str, key: str) -> Path:
    return Path(folder(), subfolder, f"{digest(key.encode()).hex()[:32]}.entry")


def _evict(folder: Path, room: int) -> None:
    """Deletes the oldest entries until the rest fit. What a killed process left half written counts as one."""
    entries = {}
    for path in [*folder.glob("*.entry"), *folder.glob(".*.partial")]:
        with suppress(FileNotFoundError):  # Another process may be evicting too.
            entries[path] = path.stat()
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        if (room := room - entries[path].st_size) < 0:
            path.unlink(missing_ok=True)
