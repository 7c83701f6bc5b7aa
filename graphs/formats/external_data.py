"""Finds and maps the files in which an ONNX model keeps its weights."""

import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from lahar.graphs.errors import FormatError
from lahar.graphs.ir.storage.mapped_file import MappedFile, file_contents

Locate = Callable[[str], Path]
"""Gives the file of external data that has this path relative to the model."""

MOST_MAPPINGS = 64
"""Each mapping holds two file descriptors, and a model may have a file for each of thousands of tensors."""


class ExternalData:
    """One model's files. Each is mapped once, and stays mapped for as long as an array views it."""

    def __init__(self, locate: Locate | None) -> None:
        self._locate, self._mappings = locate, 0
        self.files: dict[str, memoryview] = {}
        """The contents of those that have been opened, by their paths from the model's folder."""

    def view(self, tensor: str, location: str, offset: int, length: int) -> memoryview:
        """A tensor's bytes, read-only."""
        if self._locate is None:
            raise FormatError(f"tensor {tensor!r} lies in the file {location!r}, so load the model by its path")
        path = PureWindowsPath(location)  # It understands both kinds of separator.
        if not path.parts or path.anchor or ".." in path.parts:
            raise FormatError(f"tensor {tensor!r} names {location!r}, which is outside the model's folder")
        data = self.open(path.as_posix())
        if not 0 <= offset <= offset + length <= len(data):
            raise FormatError(f"{location!r} is too short for tensor {tensor!r}: it is cut short or not the data")
        return data[offset : offset + length]

    def open(self, name: str) -> memoryview:
        assert self._locate
        if name not in self.files:
            self.files[name] = file_contents(self._locate(name), may_map=self._mappings < MOST_MAPPINGS)
            self._mappings += isinstance(self.files[name].obj, MappedFile)
        return self.files[name]


def beside(model: Path, location: str) -> Path:
    """A link must stay in the model's folder, lead where the model's own link does, or lead to the hub's blobs."""
    folder, path = model.parent.resolve(), Path(os.path.realpath(model.parent / location))
    if not (path.is_relative_to(folder) or path.parent == model.resolve().parent or _is_hub_blob(folder, path)):
        raise FormatError(f"its external data {location!r} is a link that leads outside the model's folder")
    return path


def _is_hub_blob(folder: Path, path: Path) -> bool:
    """In the hub's cache, REPO/snapshots links to REPO/blobs/HASH, which may link to the shared blobs/XX/HASH."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return any(path.parent == x / "blobs" or path.parent.parent == x.parent / "blobs" for x in repositories)
