"""What a state holds between two runs. Contents never change: a run makes new ones, which replace the old.

A carried tensor is usually a list of rows in a pool, and a run appends to it in place. Where that cannot be done, as on
the host, the tensor is *unpooled*: each run is fed it like a caller's tensor, and writes all of it anew.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.memory import tensor_io
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Data, Feeds
from lahar.scheduler.runtime.stacks import corner
from lahar.scheduler.state.pool import Pool, Rows
from lahar.scheduler.state.pools import Pools

Part = Pool | str
"""A group of pooled tensors, or the name of one unpooled tensor."""


@dataclass(eq=False)
class Contents:
    """One version of a state's tensors. Creating it holds no memory: that takes `hold`, and ends with `release`."""

    executable: Executable
    pools: Pools
    """The pools that `lists` refer to. They have no groups if every tensor is unpooled."""
    lists: Sequence[Rows]
    """The state's rows in each group's pool."""
    unpooled: Mapping[str, Data]
    """The tensors that are in no pool, by input name."""
    axes: Mapping[str, int]
    """The axis on which each unpooled tensor changes its length, if it has one."""
    growing: frozenset[Part] = frozenset()
    """The parts that runs append to."""
    min_length: int = 0
    """The least length that the state can be truncated to: its length after the last run that rewrote a tensor.

    It is one more after a run that `length` does not count, such as an LSTM's or a full window's. That length then
    stands for several contents, of which only the last is left.
    """
    has_run: bool = True
    """False for a new state, which has only the arrays that the caller gave as `initial`."""
    knows_axes: bool = True
    """False if an `initial` array could grow on any of several axes, so that only the first run can show which."""
    _lease: Lease | None = field(default=None, init=False)

    @property
    def nbytes(self) -> int:
        unpooled = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.unpooled.values())
        return unpooled + sum(len(rows.numbers) * rows.pool.row_bytes for rows in self.lists)

    @property
    def length(self) -> int:
        return max(self._lengths().values(), default=0)

    def hold(self) -> None:
        for rows in self.lists:
            rows.pool.hold(rows)
        if blocks := [x.block for x in self.unpooled.values() if isinstance(x, DeviceArray)]:
            self._lease = Lease(f"a state of {self.executable.name}")
            self.executable.memory.store.hold(self._lease, blocks)

    def release(self) -> None:
        for rows in self.lists:
            rows.pool.release(rows)
        if self._lease:
            self.executable.memory.release(self._lease)

    def discard(self) -> None:
        """Releases the contents after Ctrl-C may have interrupted a `hold` or a `release`, by counting anew."""
        for rows in self.lists:
            rows.pool.lists.discard(rows)
            rows.pool.recount(rows.pool.size)
        if self._lease:
            self.executable.memory.release(self._lease)

    def copy(self) -> Contents:
        """Returns equal contents that are held and released independently of these. No tensor is copied."""
        lists = [Rows(rows.pool, rows.numbers) for rows in self.lists]
        history = self.growing, self.min_length, self.has_run, self.knows_axes
        return Contents(self.executable, self.pools, lists, self.unpooled, self.axes, *history)

    def with_feeds(self, given: Feeds) -> tuple[Stage, Feeds]:
        """Returns the first stage of a run that starts from these contents, and all that stage's feeds."""
        stage, feeds = self.pools.stage(given), self.pools.feeds(given, self.lists)
        for name, x in self.unpooled.items():
            feeds.add(name, x)
        return stage, feeds

    def after_run(self, unpooled: Mapping[str, Data], lists: Sequence[Rows], appended: Sequence[bool]) -> Contents:
        """Returns the contents that a run has made of these. `appended` says which lists have kept their old rows."""
        axes, grown, rewritten = dict(self.axes), set[Part](), set[Part]()
        for old, new, appends in zip(self.lists, lists, appended, strict=True):
            if not appends:
                rewritten.add(new.pool)
            elif len(new.numbers) > len(old.numbers):
                grown.add(new.pool)
        for name, tensor in unpooled.items():
            before = self.unpooled[name]
            changed = [axis for axis, (a, b) in enumerate(zip(before.shape, tensor.shape, strict=False)) if a != b]
            if len(changed) > 1 or len(before.shape) != len(tensor.shape):
                axes.pop(name, None)
                rewritten.add(name)
                continue
            axes.update((name, axis) for axis in changed)
            if not self._begins_with(tensor, before):
                rewritten.add(name)
            elif changed:
                grown.add(name)
        growing = (self.growing | grown) - rewritten
        after = Contents(self.executable, self.pools, lists, unpooled, axes, growing, self.min_length)
        lengths = after._lengths()
        is_counted = max(lengths.values(), default=0) in map(lengths.get, grown)
        if rewritten or (grown and not is_counted):
            after.min_length = after.length if is_counted else after.length + 1
        return after

    def truncated(self, length: int) -> Contents:
        """Returns the contents as they were at this length, or raises InputError if those cannot be recovered."""
        if not self.knows_axes:
            raise InputError(
                "the state cannot be truncated before its first run, since the graph does not declare which axis "
                "of its tensors grows. Slice its `initial` arrays instead."
            )
        if self.min_length <= length == self.length:
            return self.copy()
        if length > self.length:
            raise InputError(f"the state has a length of {self.length}, so it cannot be truncated to {length}")
        lengths = self._lengths()
        if length < self.min_length or set(lengths.values()) != {self.length}:
            raise InputError(
                f"the state cannot go back to a length of {length}, since not all of its tensors are known to "
                "have only been appended to, and alike. Keep a `fork` from that point instead, or start again with "
                "`reset()`."
            )
        unpooled = dict(self.unpooled)
        for name in filter(lengths.__contains__, self.unpooled):
            unpooled[name] = self._mapped(unpooled[name]).take(range(length), self.axes[name])
        lists = [Rows(x.pool, x.numbers[:length] if x.pool in lengths else x.numbers) for x in self.lists]
        return replace(self, unpooled=unpooled, lists=lists)

    async def arrays(self) -> dict[str, Array]:
        """Downloads every carried tensor, by input name."""
        arrays = await self.pools.read(self.lists) if self.lists else {}
        for name, x in self.unpooled.items():
            on_device = self.executable.backend, self.executable.tensors
            arrays[name] = await tensor_io.download(*on_device, x) if isinstance(x, DeviceArray) else x.copy()
        return arrays

    def _lengths(self) -> dict[Part, int]:
        """Returns the lengths of the parts that runs append to or, with none, of all parts that can change length."""
        lengths: dict[Part, int] = {x.pool: len(x.numbers) for x in self.lists if x.pool.axis is not None}
        lengths |= {name: self.unpooled[name].shape[axis] for name, axis in self.axes.items()}
        return {part: lengths[part] for part in self.growing} or lengths

    def _begins_with(self, tensor: Data, start: Data) -> bool:
        """Whether `tensor` is `start` with something appended, or with nothing.

        Elements are compared only on the host. On a device, a tensor that is only appended to would have been pooled.
        """
        if tensor is start or self.executable.backend.target.runs_kernels:
            return tensor is start
        head = corner(self._mapped(tensor), start.shape)
        return head.shape == start.shape and head.tobytes() == self._mapped(start).tobytes()

    @staticmethod
    def _mapped(x: Data) -> Array:
        return x.block.array(0, x.shape, x.dtype) if isinstance(x, DeviceArray) else x
