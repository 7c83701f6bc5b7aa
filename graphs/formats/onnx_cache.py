"""What was read from an ONNX file, kept on disk, so that a later process need neither parse it nor import onnx.

An entry describes the graph as a `.lahar` file does. In place of each large array it has where that lies, in the
model's own file or in its external data. It serves only while every one of those files is unchanged.
"""

from collections.abc import Collection
from contextlib import suppress

import msgpack
import numpy as np

from lahar.graphs.cache import disk, versioned
from lahar.graphs.cache.objects import Reader, Writer
from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.errors import LaharError
from lahar.graphs.formats.description import describe_graph, rebuild_graph
from lahar.graphs.formats.external_data import ExternalData
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.layers import CONTAINERS, TensorType
from lahar.graphs.ir.storage.mapped_file import in_memory, place_in_file


class OnnxEntry:
    """The entry for one file's bytes. `replaced` are the user's operators, whose local functions are not inlined."""

    def __init__(self, data: memoryview, suffix: str, external: ExternalData, replaced: Collection[str]) -> None:
        self._data, self._external, self._identity = data, external, _identity(data)
        self._key = repr([self._identity, suffix, sorted(replaced)])

    def read(self) -> ModelFile | None:
        """None also if external data is missing, since parsing the file then tells what is wrong."""
        return versioned.load("graphs", self._key, self._parse)

    def _parse(self, entry: memoryview) -> ModelFile | None:
        identities, description, arrays, rest = unpack(entry)
        files, places = {self._identity: self._data}, iter(arrays)

        def next_array(dtype: DType, shape: tuple[int, ...]) -> Array:
            source, offset = next(places)
            return np.ndarray(shape, dtype, files[source] if isinstance(source, str) else source, offset)

        with suppress(LaharError, OSError, ValueError):
            for name, identity in identities.items():
                files[identity] = self._external.open(name)
                if _identity(files[identity]) != identity:
                    return None
            graph = rebuild_graph(description, next_array)
            model: ModelFile = Reader([graph]).read(rest, [ModelFile, TensorType, *CONTAINERS.values()])
            return model
        return None

    def keep(self, model: ModelFile) -> None:
        """Does nothing for a graph that the format cannot describe, such as one with a tensor of strings."""
        identities = {name: _identity(data) for name, data in self._external.files.items()}
        with suppress(LaharError, ValueError, OverflowError):
            description, arrays, _ = describe_graph(model.graph)
            places = list(map(place_in_file, arrays))
            held = sum(x.nbytes for x, place in zip(arrays, places, strict=True) if not place)
            if held < disk.BOUNDS["graphs"] // 2:
                stored = [place or (in_memory(x).tobytes(), 0) for x, place in zip(arrays, places, strict=True)]
                rest = Writer([model.graph]).write(model)
                versioned.keep("graphs", self._key, msgpack.packb([identities, description, stored, rest]))


def _identity(data: memoryview) -> str:
    """Returns a mapped file's stamp, or a hash of a file that was read at once."""
    return place[0] if (place := place_in_file(np.asarray(data))) else disk.digest(data).hex()
