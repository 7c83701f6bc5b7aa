"""The cache on disk. Any entry may be missing, and is then made again.

Each kind has a subfolder of its own, with a bound in bytes. An entry is one file, replaced atomically, so processes
need no lock. It starts with a checksum of its key and its contents, so one that is damaged counts as missing.

Entries hold models' weights, and kernels that a device will run. So a subfolder is used only if it is the user's own,
and is closed to everyone else.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import platformdirs

from lahar.graphs.cache.atomic import replacing
from lahar.graphs.errors import FormatError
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
    with suppress(OSError):
        return _path(subfolder, key).exists()
    return False


def read(subfolder: str, key: str) -> memoryview | None:
    """Returns the entry's contents, or None if it is missing, unreadable or damaged."""
    found = None
    with suppress(OSError):
        data = memoryview((path := _path(subfolder, key)).read_bytes())
        if data[:CHECKSUM_BYTES] != digest(key.encode(), data[CHECKSUM_BYTES:]):
            path.unlink()
        else:
            found = data[CHECKSUM_BYTES:]
            os.utime(path)  # Eviction takes what has gone longest unused.
    return found


def write(subfolder: str, key: str, *contents: bytes | memoryview) -> None:
    """Stores an entry, unless it would take half the bound. Raises FormatError if the cache cannot be written."""
    bound, size = BOUNDS[subfolder], CHECKSUM_BYTES + sum(map(len, contents))
    if size > bound // 2:
        return
    try:
        path = _path(subfolder, key)
    except OSError as error:
        raise FormatError(f"cannot write to the cache: {error}") from error
    with suppress(OSError):
        if _room.get(path.parent, 0) < size:
            _evict(subfolder, bound - size - bound // SLACK)
            _room[path.parent] = size + bound // SLACK
        _room[path.parent] -= size
    with replacing(path, durable=False, permissions=0o600) as file:
        file.writelines([digest(key.encode(), *contents), *contents])


def keep(subfolder: str, key: str, *contents: bytes | memoryview) -> None:
    """Stores an entry and ignores a failure, for contents that only save time."""
    with suppress(FormatError):
        write(subfolder, key, *contents)


def folder() -> Path | None:
    """Returns the cache's folder, after making it if need be, or None if the cache is turned off."""
    if (chosen := os.environ.get("LAHAR_CACHE")) == "off":
        return None
    if not chosen:
        return _private(platformdirs.user_cache_path("lahar", appauthor=False))
    Path(chosen).mkdir(0o700, parents=True, exist_ok=True)  # One that exists may have other uses, so it keeps its mode.
    return Path(chosen)


def entries(subfolder: str) -> dict[Path, os.stat_result]:
    """A subfolder's files. What a killed process left half written counts as an entry, and nothing else does."""
    found = {}
    if root := folder():
        for path in [*root.glob(f"{subfolder}/*.entry"), *root.glob(f"{subfolder}/.*.partial")]:
            with suppress(FileNotFoundError):  # Another process may be evicting.
                found[path] = path.stat()
    return found


def _path(subfolder: str, key: str) -> Path:
    """Raises OSError if the subfolder cannot be used."""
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
