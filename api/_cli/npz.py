"""Feeds from, and outputs to, NumPy's files."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lahar.graphs.cache.atomic import replacing
from lahar.graphs.errors import FormatError, InputError
from lahar.graphs.ir.dtypes import Array, wide_type


def read_feeds(sources: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Each source is FILE.npz or NAME=FILE.npy. A graph with one input also takes one array that has no name."""
    feeds: dict[str, Array] = {}
    for source in sources:
        name, path = split_source(source)
        arrays = _read(path)
        if list(arrays) == ["arr_0"] and (name or len(names) == 1):
            arrays = {name or names[0]: arrays["arr_0"]}
        elif name or list(arrays) == ["arr_0"]:
            raise InputError(f"give {source!r} as FILE.npz with arrays named {list(names)}, or as NAME=FILE.npy")
        if twice := feeds.keys() & arrays:
            raise InputError(f"input {twice.pop()!r} is given twice")
        feeds |= arrays
    return feeds


def split_source(source: str) -> tuple[str, str]:
    """The input's name, which may be empty, and the file."""
    name, _, path = ("", "", source) if os.path.exists(source) or "=" not in source else source.partition("=")
    return name, path


def _read(path: str) -> dict[str, Array]:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise FormatError(f"cannot read {path!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise FormatError(f"{path!r} is damaged, or is not a .npy or .npz file of numbers") from None


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """`np.savez` would add a suffix to the path, and take an output named `file` for one of its own arguments.

    The format has no name for a narrow type such as bfloat16, so that is written as its wide type.
    """
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array.astype(wide_type(array.dtype), copy=False))
