"""Entries that Lahar's code has made, and that serve only the very same code.

Their keys have a digest of the source in them. The compiler is imported late, so an upgrade may replace it under a
running process. Such a process goes on reading the old entries, but writes none. One that cannot read its source,
as in a zip archive or a frozen application, has no entries at all.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from lahar.graphs.cache import disk
from lahar.graphs.ir.storage.stamps import stamp_of

T = TypeVar("T")

FOLDERS = [Path(__file__).parents[2] / name for name in ("graphs", "scheduler", "shaders", "workers")]

SETTLED = 2
"""Seconds after which a further change to a file is sure to show in its times."""


def is_on() -> bool:
    """Whether there can be any entries."""
    with suppress(OSError):
        return bool(VERSION and disk.folder())
    return False


def read(subfolder: str, key: str, into: memoryview | None = None) -> memoryview | None:
    return disk.read(subfolder, VERSION + key, into) if VERSION else None


def load(subfolder: str, key: str, parse: Callable[[memoryview], T]) -> T | None:
    return disk.load(subfolder, VERSION + key, parse) if VERSION else None


def has(subfolder: str, key: str) -> bool:
    return VERSION is not None and disk.has(subfolder, VERSION + key)


def keep(subfolder: str, key: str, contents: bytes | memoryview) -> None:
    if VERSION and _is_unchanged(len(sys.modules)):
        disk.keep(subfolder, VERSION + key, contents)


@lru_cache(1)
def _is_unchanged(imported: int) -> bool:
    """Only an import reads the source, so it is looked at again only when the number of modules has changed."""
    return _version() == VERSION


def _version() -> str | None:
    with suppress(OSError):
        if files := {entry.path: entry.stat() for folder in FOLDERS for entry in _sources(folder)}:
            return f"{_digest(files).hex()} {np.__version__} "
    return None


def _digest(files: Mapping[str, os.stat_result]) -> memoryview:
    """The files are read only if their stamps are new."""
    stamps = [stamp_of(status) for status in files.values()]
    has_stamps = all(stamps) and max(status.st_ctime for status in files.values()) < time.time() - SETTLED
    if not (digest := has_stamps and disk.read("digests", repr(stamps))):
        digest = memoryview(disk.digest(*(disk.digest(Path(path).read_bytes()) for path in files)))
        if has_stamps and stamps == [stamp_of(os.stat(path)) for path in files]:
            disk.keep("digests", repr(stamps), digest)
    return digest


def _sources(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():  # An editor's lock may be a link to nothing.
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


VERSION = _version()
