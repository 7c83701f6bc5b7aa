"""Converted graphs in the cache: a `.lahar` file for each repository and precision, which is replaced all at once.

The file's metadata says what it was made from, so a folder that has changed replaces its old conversion. Its checksums
are read once. After that its stamp vouches for it, as an ONNX file's does, and its weights are only mapped.
"""

import json
import logging
import re
import warnings
from contextlib import suppress

from lahar.graphs.cache import disk
from lahar.graphs.cache.fingerprints import from_files
from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import FormatError
from lahar.graphs.formats import lahar_file
from lahar.graphs.formats.external_data import ExternalData
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.formats.onnx_cache import OnnxEntry
from lahar.graphs.ir.layers import layers_of
from lahar.graphs.ir.storage.mapped_file import file_contents
from lahar.graphs.ir.storage.stamps import version_of
from lahar.graphs.model.graph import Graph
from lahar.text._repository import Repository

REVISION = 3
"""Raise it when a change to the conversion or the quantisation should reach the models that users have cached."""

_MAY_HOLD_THE_MODEL = re.compile(
    r"(genai_)?config\.json|modules\.json|.*\.index\.json|(?!\.|.*\.(jsonl?|jinja|md|txt|log|csv|py|ipynb|np[yz])$).*"
)
"""ONNX's external data can have any name."""

logger = logging.getLogger("lahar.progress")


class Conversion:
    """Make it before reading the source, so that a change during the conversion is noticed at the next start."""

    def __init__(self, repository: Repository, precision: str) -> None:
        self._name, self._key = repository.name, repr([str(repository.folder.resolve()), precision, REVISION])
        self._source = json.dumps({} if repository.commit else _versions(repository))

    @collecting_seldom()
    def read(self) -> Graph | None:
        """Returns None if the file is missing, damaged or out of date."""
        disk.remove_abandoned("models")
        with suppress(OSError, FormatError):
            data = file_contents(disk.path_of("models", self._key))
            entry = OnnxEntry(data, ".lahar", ExternalData(None), ())
            if not (model := entry.read()):
                entry.keep(model := ModelFile(lahar_file.read(data), ()))
            if model.graph.metadata.get("converted_from") == self._source:
                from_files.add(model.graph)
                return model.graph
        return None

    def keep(self, graph: Graph) -> Graph:
        """Stores the graph, and returns it as later starts will find it, with its weights left in the file."""
        logger.info("%s: writing to the cache", self._name)
        graph = Graph(layers_of(graph), graph.outputs, {**graph.metadata, "converted_from": self._source})
        try:
            lahar_file.save(graph, disk.make_room("models", self._key, graph.constant_bytes))
        except FormatError as error:
            warnings.warn(f"{self._name!r} will be converted again at the next start: {error}", stacklevel=1)
        return self.read() or graph


def _versions(repository: Repository) -> dict[str, str]:
    versions = {}
    for file in filter(_MAY_HOLD_THE_MODEL.fullmatch, repository.files):
        with suppress(OSError):
            versions[file] = version_of(repository.folder / file)
    return versions
