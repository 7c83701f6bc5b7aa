"""Replaces a file all at once."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lahar.graphs.errors import FormatError


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds either its old contents or all of the new. Old mappings keep the old.

    Only if it is `durable` does that hold through a loss of power.
    """
    destination = Path(os.path.realpath(path))
    temporary = destination.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with temporary.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary)
        temporary.replace(destination)
    except OSError as error:
        raise FormatError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
