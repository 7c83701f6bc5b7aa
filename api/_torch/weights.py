"""Keeps a `Parameter` equal to each of PyTorch's weights, for all the graphs that read that weight."""

import weakref
from typing import Protocol

import numpy as np
import torch

from lahar._torch.snapshots import Checkpoints, snapshot
from lahar.graphs.formats.aten.types import as_array
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.mapped_file import immutable
from lahar.graphs.ir.primitives import Parameter


class User(Protocol):
    def close(self) -> None:
        """Called, perhaps by the garbage collector, when one of its weights has gone."""


class Weight:
    """It holds no reference to its tensor, and is closed when that goes or changes its type or shape."""

    address: int | None
    """Where the tensor is for as long as it is unchanged. If None, only its contents can tell."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = _layout(tensor)
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self.parameter = Parameter(self._watch(tensor, snapshot(tensor)))
        self.close = weakref.finalize(tensor, self._close, id(tensor))
        self.close.atexit = False

    def refresh(self, tensor: torch.Tensor) -> None:
        """Replaces the parameter if the tensor differs from it in any bit."""
        if tensor.const_data_ptr() == self.address:
            return
        self.address, kept, old = None, snapshot(tensor), self.parameter.now
        bits = f"u{tensor.element_size()}"
        if not np.array_equal(as_array(tensor).view(bits), old.contents.view(bits)):
            self.parameter.replace(_contents(tensor, kept))
        elif kept is not None:  # Nothing is repacked, but the old snapshot's memory can go.
            self.parameter.now = old._replace(contents=as_array(kept))
        self.address = None if kept is None else kept.const_data_ptr()

    def _watch(self, tensor: torch.Tensor, kept: torch.Tensor | None) -> Array:
        self.address = None if kept is None else kept.const_data_ptr()
        return _contents(tensor, kept)

    def _close(self, key: int) -> None:
        del _weights[key]
        for user in list(self.users):
            user.close()


_weights: dict[int, Weight] = {}
"""By the `id` of the tensor."""


def weight_of(tensor: torch.Tensor, checkpoints: Checkpoints) -> Weight:
    """Returns the tensor's weight, up to date. Only one thread at a time may call this."""
    if (weight := _weights.get(id(tensor))) and weight.layout != _layout(tensor):
        weight.close()
    if weight := _weights.get(id(tensor)):
        weight.refresh(tensor)
        return weight
    checkpoints.move_out(tensor)
    return _weights.setdefault(id(tensor), Weight(tensor))


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()


def _contents(tensor: torch.Tensor, kept: torch.Tensor | None) -> Array:
    return immutable(as_array(tensor)) if kept is None else as_array(kept)
