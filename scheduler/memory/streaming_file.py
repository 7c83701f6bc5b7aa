"""The file from which streamed weights are copied in. Each is packed once, and written there as its kernels read it."""

import io
import tempfile
import threading
from collections.abc import Mapping

import numpy as np
import trio

from lahar.graphs.cache import disk
from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.sizes import NO_SIZES
from lahar.graphs.ir.values import Value, parameters_of
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.packing import pack
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName, Region


class StreamingFile:
    """A temporary file of one model's packed weights. It has no name, so it goes with the process.

    It is read and not mapped, so it never counts as resident memory. It is in the cache's folder if there is one, since
    the system's temporary folder may itself be in memory.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._file: io.BufferedRandom | None = None
        self._entries: dict[bytes | None, tuple[int, list[object] | None]] = {}
        """For each weight's recipe, its offset in the file and the versions of the parameters that it came from."""

    async def load(
        self, loads: Mapping[Value, Region], epoch: Epoch, blocks: Mapping[BlockName, Block], *staging: Block
    ) -> None:
        """Copies weights to their regions, through staging if there is any."""

        def read_all() -> None:
            for x, (block, offset, _) in loads.items():
                self._read(x, epoch, 0, blocks[block].array(offset, (_bytes(x),), copying.BYTE))

        if not staging:
            await trio.to_thread.run_sync(read_all)
            return
        for x, (block, offset, _) in loads.items():
            for start in range(0, _bytes(x), staging[0].size):
                piece = staging[0].array(0, (min(staging[0].size, _bytes(x) - start),), copying.BYTE)
                await trio.to_thread.run_sync(self._read, x, epoch, start, piece)
                await copying.transfer(self._backend, staging[0], 0, blocks[block], offset + start, piece.size)

    def close(self) -> None:
        """Deletes the file. A run that was still waiting for its batch when the model closed opens a new one."""
        if self._file:
            self._file.raw.close()
        self._file, self._entries = None, {}

    def _read(self, weight: Value, epoch: Epoch, start: int, target: Array) -> None:
        """Fills `target` with a weight's bytes from `start` on. The weight is first packed, if it is new or stale."""
        versions = [epoch[x].version for x in parameters_of([weight]).values()]
        with self._lock:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=disk.folder())  # noqa: SIM115
                offset, written = self._entries.get(weight.recipe) or (self._file.seek(0, io.SEEK_END), None)
                if written != versions:
                    packed = np.empty(NO_SIZES.shape(weight.shape), weight.dtype)
                    pack(weight, packed, epoch)
                    if weight.recipe in self._entries:  # A write that fails leaves neither the old nor the new.
                        self._entries[weight.recipe] = offset, None
                    self._file.seek(offset)
                    self._file.write(packed.reshape(-1).view(np.uint8).data)
                    self._file.flush()
                    self._entries[weight.recipe] = offset, versions
                self._file.seek(offset + start)
                self._file.readinto(target.data)
            except OSError as error:
                raise OutOfMemoryError(
                    f"the weights that are streamed need a file in the cache's folder: {error}. "
                    "Make room there, or set LAHAR_CACHE to another folder."
                ) from None


def _bytes(weight: Value) -> int:
    return int(weight.count) * weight.dtype.itemsize
