"""Hashes of arrays' contents, by which weights are known on a device and on disk.

Hashing all of a model's weights takes longer than a start should. So the digests of the arrays in a file are kept under
the file's stamp, as git's index keeps those of a working tree, and only the first process reads them.
"""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgpack

from lahar.graphs.cache import disk
from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.storage.immutable import is_immutable
from lahar.graphs.ir.storage.mapped_file import pieces, place_in_file
from lahar.graphs.ir.values import check_interrupted
from lahar.graphs.threads import for_each

SMALL = 4096
"""An array of fewer bytes is hashed in less time than it is looked up."""

BYTES_FOR_A_THREAD = 16 << 20

_known: dict[int, bytes] = {}
"""Of the large arrays that are alive and cannot change, by their ids."""


def digests(arrays: Iterable[Array]) -> dict[int, bytes]:
    """The digest of each array's bytes, by the array's id."""
    found, large = dict[int, bytes](), dict[int, Array]()
    for array in arrays:
        if known := _known.get(id(array)) or (array.nbytes < SMALL and _hash(array)):
            found[id(array)] = known
        else:
            large[id(array)] = array
    by_file = defaultdict[str, dict[int, str]](dict)
    for number, array in large.items():
        if place := place_in_file(array):
            by_file[place[0]][number] = f"{place[1]}+{array.nbytes}"
    indexes = {stamp: disk.load("digests", stamp, _parse_index) or {} for stamp in by_file}
    for stamp, places in by_file.items():
        found |= {number: indexes[stamp][place] for number, place in places.items() if place in indexes[stamp]}

    found |= (new := _hash_all([array for number, array in large.items() if number not in found]))
    for stamp, places in by_file.items():
        if added := {place: new[number] for number, place in places.items() if number in new}:
            disk.keep("digests", stamp, msgpack.packb(indexes[stamp] | added))
    for number, array in large.items():
        if is_immutable(array):
            weakref.finalize(array, _known.pop, number, None).atexit = False
            _known[number] = found[number]
    return found


def _parse_index(data: memoryview) -> dict[str, bytes]:
    return dict(unpack(data).items())


def _hash(array: Array) -> bytes:
    summed = hashlib.sha256()
    for piece in [repr(array.tolist()).encode()] if array.dtype.hasobject else pieces(array):
        summed.update(piece)
    return summed.digest()


def _hash_all(arrays: Sequence[Array]) -> dict[int, bytes]:
    found, interrupted = dict[int, bytes](), check_interrupted.get()

    def add(array: Array) -> None:
        interrupted()
        found[id(array)] = _hash(array)

    for_each(add, sorted(arrays, key=lambda x: -x.nbytes), sum(x.nbytes for x in arrays) // BYTES_FOR_A_THREAD)
    return found
