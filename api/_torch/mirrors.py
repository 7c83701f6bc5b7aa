"""Copies on the device of tensors that change too often to be weights, such as a static KV cache.

A graph that writes a few rows of one writes them twice: on the device, and in PyTorch's tensor. Then the two are equal
again, and the whole tensor has not moved.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lahar._runner import Runner
from lahar._thread import EngineThread
from lahar._torch.snapshots import is_small, snapshot
from lahar.graphs.formats.aten.registry import aten
from lahar.graphs.formats.aten.types import as_array
from lahar.scheduler.memory.tensors import Tensor

PARTIAL_WRITES: dict[Any, Callable[..., object]] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.slice_scatter.default: lambda x, rows, *where: aten.slice.Tensor(x, *where).copy_(rows),
    aten.select_scatter.default: lambda x, row, *where: aten.select.int(x, *where).copy_(row),
}
"""The operators that change a part of their first argument, and how each is done in place."""


class Mirror:
    _identity: object
    """None while the tensor may differ from the copy on the device."""

    def __init__(self, tensor: torch.Tensor, runner: Runner) -> None:
        self._watch(tensor)
        self.on_device: Tensor = runner.upload(as_array(tensor))

    def equals(self, tensor: torch.Tensor) -> bool:
        return self._identity == _identity(tensor)

    def diverge(self) -> None:
        """Call this before the device writes. It also lets PyTorch's tensor be written without being copied."""
        self._snapshot = self._identity = None

    def catch_up(self, operator: Any, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        """Repeats in PyTorch's tensor the write that the device has made."""
        PARTIAL_WRITES[operator](tensor, *arguments, **keywords)
        self._watch(tensor)

    def _watch(self, tensor: torch.Tensor) -> None:
        self._snapshot = snapshot(tensor)
        self._identity = _identity(tensor) if self._snapshot is not None or is_small(tensor) else None


_mirrors: dict[EngineThread, WeakIdKeyDictionary] = {}


def mirror_of(tensor: torch.Tensor, engine: EngineThread, runner: Runner) -> Mirror:
    """Returns the tensor's mirror on an engine, and uploads it first if it is absent or out of date."""
    mirrors = _mirrors.get(engine) or _mirrors.setdefault(engine, WeakIdKeyDictionary())
    if not (tensor in mirrors and mirrors[tensor].equals(tensor)):
        mirrors.pop(tensor, None)
        mirrors[tensor] = Mirror(tensor, runner)
    found: Mirror = mirrors[tensor]
    return found


def _identity(tensor: torch.Tensor) -> object:
    """What a write changes: the bytes of a small tensor, or the address of one that has a snapshot."""
    contents = as_array(tensor).tobytes() if is_small(tensor) else tensor.const_data_ptr()
    return contents, tensor.dtype, tensor.shape, tensor.stride()
