"""What a state holds between two runs. Contents never change: a run makes new ones, which take the place of the old.

They come in two forms. `Rows` (pooled.py) lie in pools, and are appended to in place. `Whole` tensors serve wherever
that cannot be done, as for a graph that runs in stages, or on the host. Each run then writes all of them anew.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.tracing.carry import is_placeholder
from lahar.graphs.tracing.first_state import Pairs
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.loops import concat_stage
from lahar.scheduler.runtime.request import Data, Outputs, Request


class Contents(Protocol):
    @property
    def nbytes(self) -> int: ...

    def shared(self) -> "Contents":
        """The same for another state, which releases it in its own time."""

    def release(self) -> None: ...

    async def arrays(self) -> dict[str, Array]: ...


class Outcome(NamedTuple):
    """What a run gives its caller, and what its state becomes if the caller is still there to take that."""

    outputs: Outputs
    contents: Contents


@dataclass(frozen=True, eq=False)
class Whole:
    executable: Executable
    values: Mapping[str, Data]
    """By input name."""
    lease: Lease

    @classmethod
    def of(cls, executable: Executable, values: Mapping[str, Data]) -> "Whole":
        lease = Lease(f"a state of {executable.name}")
        executable.memory.store.hold(lease, [x.block for x in values.values() if isinstance(x, DeviceArray)])
        return cls(executable, values, lease)

    @property
    def nbytes(self) -> int:
        return sum(int(np.prod(x.shape)) * x.dtype.itemsize for x in self.values.values())

    def shared(self) -> "Whole":
        return Whole.of(self.executable, self.values)

    def release(self) -> None:
        self.executable.memory.release(self.lease)

    async def arrays(self) -> dict[str, Array]:
        arrays = {}
        for name, x in self.values.items():
            if isinstance(x, DeviceArray):
                feeds = Feeds({"0": (1, *x.shape)}, {}, {"0": x._replace(shape=(1, *x.shape))})
                request = self.executable.request(Feeds({}, {})).attempt(concat_stage(1, x.dtype), feeds)
                x = (await self.executable.run(request))["y"].reshape(x.shape)
            arrays[name] = np.array(x)
        return arrays

    async def run(self, request: Request, pairs: Pairs) -> Outcome:
        executable, given, holder = self.executable, request.feeds, Lease(self.lease.name)
        feeds = Feeds(
            given.shapes | {name: x.shape for name, x in self.values.items()},
            given.arrays | {name: x for name, x in self.values.items() if not isinstance(x, DeviceArray)},
            given.tensors | {name: x for name, x in self.values.items() if isinstance(x, DeviceArray)},
        )
        try:
            outputs = await executable.run(
                request.attempt(executable.stage, feeds, holders={y: holder for y, _ in pairs})
            )
            values = {name: outputs.pop(output) for output, name in pairs}
            values |= {x: self.values[x] for y, x in pairs if is_placeholder(y, values[x].shape, given.shapes)}
            for name, x in values.items():
                if x.dtype != self.values[name].dtype:
                    raise InputError(f"input {name!r} must be {self.values[name].dtype}, but is carried from {x.dtype}")
            return Outcome(outputs, Whole.of(executable, values))
        finally:
            executable.memory.release(holder)
