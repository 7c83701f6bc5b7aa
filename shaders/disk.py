"""What one process leaves on disk for the next. Anything here may be missing, and is then made again.

An entry is one file, replaced all at once, so processes need no lock. It starts with a digest of its key and its
contents, so one that is damaged counts as missing.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import platformdirs

from lahar.graphs.atomic import replacing
from lahar.graphs.errors import FormatError
from lahar.graphs.target import MIB

SHELF_BYTES = 256 * MIB

_writes: defaultdict[str, Iterator[int]] = defaultdict(count)


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def read(shelf: str, key: str) -> bytes | None:
    with suppress(OSError):
        data = _path(shelf, key).read_bytes()
        if data[:32] == digest(key.encode(), data[32:]):
            return data[32:]
    return None


def write(shelf: str, key: str, contents: bytes) -> None:
    """Raises FormatError if the cache cannot be written."""
    path = _path(shelf, key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if next(_writes[shelf]) % 256 == 0:
            _make_room(path.parent)
    with replacing(path, durable=False) as file:
        file.write(digest(key.encode(), contents) + contents)


def keep(shelf: str, key: str, contents: bytes) -> None:
    """Writes what only saves time, and so is not worth an error."""
    with suppress(FormatError):
        write(shelf, key, contents)


def _path(shelf: str, key: str) -> Path:
    root = os.environ.get("LAHAR_CACHE") or platformdirs.user_cache_dir("lahar", appauthor=False)
    return Path(root, shelf, f"{digest(key.encode()).hex()[:32]}.entry")


def _make_room(folder: Path) -> None:
    """The oldest go first."""
    room, entries = SHELF_BYTES, {path: path.stat() for path in folder.glob("*.entry")}
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        if (room := room - entries[path].st_size) < 0:
            path.unlink()
