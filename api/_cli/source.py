"""The model that a command is given, with the options that say how to load it."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lahar._cli.terminal import by_name, progress
from lahar.graphs.errors import InputError
from lahar.graphs.formats.loading import read_model
from lahar.graphs.formats.model_file import ModelFile


class Source(NamedTuple):
    model: str
    operators: Sequence[str] | None
    allow_kernels: bool

    def read(self) -> ModelFile:
        functions = by_name("--operator", map(_operator, self.operators or ()))
        with progress("Loading"):
            return read_model(self.model, functions or None, self.allow_kernels)


def _operator(option: str) -> tuple[str, Callable[..., Any]]:
    """The module may also lie in the current folder."""
    name, _, function = option.partition("=")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return name, pkgutil.resolve_name(function.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--operator takes NAME=MODULE:FUNCTION, but {option!r} cannot be found: {error}") from None
