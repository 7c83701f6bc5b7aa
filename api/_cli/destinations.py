"""Keeps what a command writes from destroying what it reads, or from being mixed with what it prints."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lahar._cli.npz import split_source
from lahar._cli.source import Source
from lahar.graphs.errors import InputError
from lahar.graphs.model.graph import Graph


def load_for_writing(source: Source, inputs: Sequence[str] | None, *destinations: Path | None) -> Graph:
    """Loads the model for a command that will write these files.

    Raises if one of them is the model, its external data, an input or another destination. If one is the standard
    output, whatever the command prints from here on goes to the standard error.
    """
    loaded = source.read()
    taken = dict.fromkeys(loaded.files, "part of the model")
    taken |= {Path(split_source(given)[1]): "an input" for given in inputs or ()}
    for destination in filter(None, destinations):
        for path, role in taken.items():
            if _same_file(destination, path):
                raise InputError(f"{str(destination)!r} is {role}, and would be lost. Choose another file to write")
        taken[destination] = "already being written"
        if _is_standard_output(destination):
            sys.stdout = sys.stderr
    return loaded.graph


def _same_file(a: Path, b: Path) -> bool:
    """A pipe or a device loses nothing by being written."""
    if os.path.exists(a) and os.path.exists(b):
        return a.is_file() and a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def _is_standard_output(path: Path) -> bool:
    return os.path.exists(path) and os.path.samestat(path.stat(), os.fstat(1))
