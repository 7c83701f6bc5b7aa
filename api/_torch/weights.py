"""Keeps a `Parameter` equal to each of PyTorch's weights, for all the graphs that read that weight."""

import weakref
from ctypes import string_at
from typing import Protocol

import numpy as np
import torch

from lahar._torch.snapshots import Checkpoints, is_small, snapshot
from lahar.graphs.formats.aten.types import as_array
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.ir.storage.immutable import immutable


class User(Protocol):
    def close(self) -> None:
        """Called, perhaps by the garbage collector, when one of its weights has gone."""


class Weight:
    """It holds no reference to its tensor, and is closed when that goes or changes its type or shape."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = _layout(tensor)
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self.parameter = Parameter(contents := _contents(tensor, kept := snapshot(tensor)))
        self._watch(tensor, kept, contents)
        self._key, self._tensor = id(tensor), weakref.ref(tensor, lambda _: self.close())

    def is_current(self, tensor: torch.Tensor) -> bool:
        """A quick test, for a tensor of this layout. If it fails, `refresh` finds out whether anything has changed."""
        address = tensor.const_data_ptr()
        return address == self._address or bool(self._bytes and string_at(address, len(self._bytes)) == self._bytes)

    def refresh(self, tensor: torch.Tensor) -> None:
        """Replaces the parameter if the tensor differs from it in any bit."""
        self._address, self._bytes = None, b""
        kept, old, bits = snapshot(tensor), self.parameter.now, f"u{tensor.element_size()}"
        if not np.array_equal(as_array(tensor).view(bits), old.contents.view(bits)):
            self.parameter.replace(_contents(tensor, kept))
        elif kept is not None:  # Nothing is repacked, but the old snapshot's memory can go.
            self.parameter.now = old._replace(contents=as_array(kept))
        self._watch(tensor, kept, self.parameter.now.contents)

    def _watch(self, tensor: torch.Tensor, kept: torch.Tensor | None, contents: Array) -> None:
        self._address = None if kept is None else kept.const_data_ptr()
        self._bytes = contents.tobytes() if is_small(tensor) else b""

    def close(self) -> None:
        del self._tensor  # Its callback goes with it, so this happens once.
        _weights.pop(self._key, None)
        for user in list(self.users):
            user.close()


_weights = weakref.WeakValueDictionary[int, Weight]()
"""By the `id` of the tensor. A weight that no graph uses is dropped, with its copy of the contents."""


def weight_of(tensor: torch.Tensor, checkpoints: Checkpoints) -> Weight:
    """Returns the tensor's weight, up to date. Only one thread at a time may call this."""
    if (weight := _weights.get(id(tensor))) and weight.layout != _layout(tensor):
        weight.close()
    if weight := _weights.get(id(tensor)):
        if not weight.is_current(tensor):
            weight.refresh(tensor)
        return weight
    checkpoints.move_out(tensor)
    return _weights.setdefault(id(tensor), Weight(tensor))


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()


def _contents(tensor: torch.Tensor, kept: torch.Tensor | None) -> Array:
    return immutable(as_array(tensor)) if kept is None else as_array(kept)
