"""Writes a file all at once, so that a failure leaves the old contents."""

import io
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lahar.graphs.errors import FormatError

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True, permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds either its old contents or all of the new. Old mappings keep the old.

    Only if it is `durable` does that hold through a loss of power. A pipe, a device or an open descriptor such as
    /dev/stdout cannot be replaced, so it is written to. A new file gets `permissions`, less the umask.
    """
    is_stream = _DESCRIPTOR.fullmatch(os.path.abspath(path)) or (os.path.exists(path) and not os.path.isfile(path))
    try:
        with io.BufferedWriter(_Stream(path, "a")) if is_stream else _beside(path, durable, permissions) as file:
            yield file
    except OSError as error:
        raise FormatError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error


class _Stream(io.FileIO):
    """Has no position. /dev/null claims to have one, and zipfile would then compute offsets from it."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        raise io.UnsupportedOperation("a stream has no position")


@contextmanager
def _beside(path: str | os.PathLike[str], durable: bool, permissions: int) -> Iterator[BinaryIO]:
    """A temporary file in the same folder, which takes the path's place once it is complete."""
    destination = Path(os.path.realpath(path))
    temporary = destination.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=permissions)) as file:
            if destination.exists():  # Before anything is written, so that a private file's successor never shows.
                shutil.copymode(destination, temporary)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(destination)
    finally:
        with suppress(OSError):
            temporary.unlink()
