"""Packs a weight into the form that its kernels read. One that is slow to pack is kept on disk, packed."""

import mmap
import time

import numpy as np

from lahar.graphs.formats.fingerprints import digest, sample
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.mapped_file import copy_into
from lahar.graphs.ir.primitives import Constant, Copy
from lahar.graphs.ir.target import MIB
from lahar.graphs.ir.values import Value, evaluate_lazily, toposort
from lahar.shaders import disk
from lahar.shaders.cache import GENERATOR

SMALLEST_CACHED = 64 << 10

SLOW_PACKING = 300 * MIB
"""Bytes a second. An entry is read and checked at about twice this rate, so it would gain little on faster packing."""


def pack(weight: Value, packed: Array) -> None:
    """Fills a contiguous array of the weight's shape and type."""
    if packed.nbytes < SMALLEST_CACHED:
        _compute(weight, packed)
    else:
        _pack_or_read(weight, packed)


def _pack_or_read(weight: Value, packed: Array) -> None:
    """An entry is found by samples of its sources, and starts with their digests (graphs/formats/fingerprints.py)."""
    sources = [x.primitive.array for x in toposort([weight]) if isinstance(x.primitive, Constant)]
    key, data = repr([GENERATOR, weight.recipe, *map(sample, sources)]), packed.reshape(-1).view(np.uint8)
    if (entry := disk.read("weights", key)) and entry[: -data.size] == b"".join(map(digest, sources)):
        data[:] = np.frombuffer(entry[-data.size :], np.uint8)
        return
    data[:: mmap.PAGESIZE] = 0  # The first touch of each page is slow, whatever is written there.
    start = time.thread_time()
    _compute(weight, packed)
    if (time.thread_time() - start) * SLOW_PACKING > max(data.size, sum(array.nbytes for array in sources)):
        disk.keep("weights", key, *map(digest, sources), data.data)


def _compute(weight: Value, packed: Array) -> None:
    """A final copy is skipped, since writing the elements out packs them anyway."""
    copy_into(packed, evaluate_lazily(weight.inputs[0] if isinstance(weight.primitive, Copy) else weight))
