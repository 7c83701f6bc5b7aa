"""Tensors that stay on the device between runs, and the scopes that close them."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.scheduler.mailbox import Finalizer, Mailbox
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.reclaimer import Reclaimer
from lahar.workers.backend import Block


def as_shape(sizes: Any, what: str) -> tuple[int, ...]:
    """Converts a caller's sizes to a shape, or raises an InputError that calls them `what`."""
    try:
        shape = tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
    except TypeError:
        shape = (-1,)
    if any(size < 0 for size in shape) or len(shape) > 32:
        raise InputError(f"{what} must consist of at most 32 whole numbers from 0 up, but is {sizes!r}")
    return shape


class DeviceArray(NamedTuple):
    """What a run knows of a tensor on the device."""

    block: Block
    shape: tuple[int, ...]
    dtype: DType
    owner: Lease | None = None
    """The lease of the caller's `Tensor`, if the array is one."""


class Tensor:
    """An array on the device, from `engine.upload`, `engine.empty` or `keep`. It is a valid feed on that engine."""

    def __init__(self, home: DeviceTensors, block: Block, name: str, shape: tuple[int, ...], dtype: DType) -> None:
        self._home, self._block, self._lease = home, block, Lease(f"tensor {name!r}")
        self._name, self._shape, self._dtype = name, shape, dtype
        self._finalizer = Finalizer(home.mailbox, self, partial(home.release, self._lease, block.size))

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def closed(self) -> bool:
        return self._home.closed or self._finalizer.closed

    def view(self, shape: Iterable[int] | int) -> Tensor:
        """Returns the same memory in another shape, in which one size may be -1. It stays valid if this one closes."""
        sizes, count = list(shape) if isinstance(shape, Iterable) else [shape], math.prod(self.shape)
        if sizes.count(-1) == 1 and (others := math.prod(as_shape([n for n in sizes if n != -1], "a view's shape"))):
            sizes[sizes.index(-1)] = count // others
        if math.prod(new_shape := as_shape(sizes, "a view's shape")) != count:
            raise InputError(f"a tensor of shape {self.shape} cannot be viewed as {tuple(sizes)}")
        return self._home.adopt(self._home.device_array(self)._replace(shape=new_shape), self.name)

    def close(self) -> None:
        """Frees the tensor, once the runs that use it have ended."""
        self._finalizer.close()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Downloads a `Runner`'s tensor, for `np.asarray`. Under trio, use `await engine.download(tensor)`."""
        if not self._home.download:
            raise InputError(
                f"tensor {self.name!r} is on the device. Get its array with `await engine.download(tensor)`."
            )
        if copy is False:
            raise ValueError(f"tensor {self.name!r} is on the device, so an array of it has to be a copy")
        return np.asarray(self._home.download(self), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self.closed}Tensor {self.name!r} {self.dtype} {self.shape}>"


class Scope:
    """A `with` block that closes the tensors made inside it, last first."""

    def __init__(self, home: DeviceTensors) -> None:
        self._home = home
        self._tensors: dict[Tensor, None] = {}
        self._outer: tuple[weakref.ref[Scope], ...] = ()
        self._open = False

    def keep(self, tensor: Tensor) -> Tensor:
        """Hands a tensor to the enclosing scope or, if there is none, to the caller."""
        ours = isinstance(tensor, Tensor) and tensor._home.mailbox is self._home.mailbox
        (tensor._home if ours else self._home).block_of(tensor)  # Raises unless it is an open tensor of this engine.
        if tensor in self._tensors:
            del self._tensors[tensor]
            if outer := self._home.innermost(self._outer):
                outer._take(tensor)
        return tensor

    def __enter__(self) -> Self:
        self._outer, self._open = tuple(x for x in _scopes.get() if x()), True
        self._token = _scopes.set((weakref.ref(self), *self._outer))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        _scopes.reset(self._token)
        while self._tensors:
            self._tensors.popitem()[0].close()

    def _take(self, tensor: Tensor) -> None:
        self._tensors[tensor] = None
        if len(self._tensors).bit_count() == 1:  # A long loop that closes its tensors must not pile them up here.
            self._tensors = {tensor: None for tensor in list(self._tensors) if not tensor.closed}


_scopes: ContextVar[tuple[weakref.ref[Scope], ...]] = ContextVar("scopes", default=())
"""The open scopes, innermost first. The references are weak, so a scope whose exit Ctrl-C skipped does not live on."""


class DeviceTensors:
    """The caller's tensors on one device. Any thread may use a `Tensor`, but only the engine's may use the store."""

    def __init__(self, memory: MemoryManager, reclaimer: Reclaimer, mailbox: Mailbox) -> None:
        """All the devices of one engine share a mailbox, so the mailbox also tells which engine a tensor is on."""
        self.memory, self._reclaimer, self.mailbox = memory, reclaimer, mailbox
        self.download: Callable[[Tensor], Array] | None = None
        """How a caller outside trio gets a tensor's contents."""
        self.alive: weakref.WeakKeyDictionary[Tensor, None] = weakref.WeakKeyDictionary()
        self.closed = False

    def release(self, lease: Lease, size: int) -> None:
        self.memory.release(lease)
        self._reclaimer.note_freed(size)

    def are_held(self, arrays: Iterable[DeviceArray]) -> bool:
        """Whether the arrays are all still open. Another thread may have closed one since it was checked."""
        alive = self.memory.store.alive
        return all(x.owner is None or x.owner in alive.get(x.block, ()) for x in arrays)

    def share(self, lease: Lease, arrays: Collection[DeviceArray]) -> bool:
        """Adds the arrays' blocks to a lease if they are all still open, and returns whether they are."""
        if intact := self.are_held(arrays):
            self.memory.store.hold(lease, [x.block for x in arrays])
        return intact

    def adopt(self, array: DeviceArray, name: str) -> Tensor:
        """Wraps an array in a `Tensor` for the caller, which belongs to the innermost open scope."""
        tensor = Tensor(self, array.block, name, array.shape, array.dtype)

        def register() -> None:
            if self.share(tensor._lease, [array]):
                self.alive[tensor] = None
            else:
                tensor.close()

        self.mailbox.call(register, now=True)
        if scope := self.innermost(_scopes.get()):
            scope._take(tensor)
        return tensor

    def has(self, tensor: Tensor) -> bool:
        return tensor._home is self

    def block_of(self, tensor: Tensor) -> Block:
        """Returns a tensor's block, or raises if it is no tensor, is closed, or is on another device."""
        if not isinstance(tensor, Tensor):
            raise InputError(f"a lahar.Tensor is needed here, but this is a {type(tensor).__name__}")
        if tensor.closed:
            raise DisposedError(f"tensor {tensor.name!r} has been closed")
        if tensor._home is not self:
            other = "device" if tensor._home.mailbox is self.mailbox else "engine"
            raise InputError(f"tensor {tensor.name!r} belongs to another {other}. Download it, and use that array.")
        return tensor._block

    def device_array(self, tensor: Tensor) -> DeviceArray:
        return DeviceArray(self.block_of(tensor), tensor.shape, tensor.dtype, tensor._lease)

    def innermost(self, scopes: Iterable[weakref.ref[Scope]]) -> Scope | None:
        """Returns the first of these scopes that is open and belongs to this engine."""
        return next((x for ref in scopes if (x := ref()) and x._open and x._home.mailbox is self.mailbox), None)
