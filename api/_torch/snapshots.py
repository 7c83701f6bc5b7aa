"""Tells whether a tensor has been written, by any means, without reading it.

PyTorch's version counter misses writes through `.data` and NumPy. Copy-on-write misses none: a *snapshot* shares a
tensor's memory, and PyTorch moves the tensor elsewhere before it lets anything write there. So a tensor that is still
at its snapshot's address is unchanged. That needs memory which PyTorch owns, and has given out no pointer to.
"""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
import torch

_CHECKPOINT = re.compile(rb'.{4}\0{4}\{"|PK\x03\x04', re.DOTALL)
"""How a file of safetensors or of `torch.save` begins."""

SMALL_BYTES = 8192
"""A tensor of up to this size is simply compared at each call. PyTorch 2.13 cannot resize a storage that has a
snapshot, and the buffers that modules resize are small."""


def is_small(tensor: torch.Tensor) -> bool:
    return bool(0 < tensor.nbytes <= SMALL_BYTES and tensor.is_contiguous() and not tensor.is_neg())


def snapshot(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a tensor of the same memory that will never change, unless it is small or could be written unseen."""
    if not is_small(tensor) and _has_sole_use(tensor):
        with suppress(RuntimeError):  # The memory is not PyTorch's, or is shared with other processes.
            return torch._lazy_clone(tensor.detach())
    return None


def _has_sole_use(tensor: torch.Tensor) -> bool:
    """An array from `numpy()` or DLPack holds the tensor or its storage, and writes without asking PyTorch."""
    holders: int = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # Less the one made for asking.
    return holders == 1 and (tensor.requires_grad or tensor._use_count() == 1)


class Checkpoints:
    """The checkpoints that this process has mapped privately, as `from_pretrained` does.

    A tensor in one of them has no snapshot. But unlike one from `from_numpy`, it is the only way to write its memory,
    so it can move to PyTorch's own memory and nobody will know.
    """

    def move_out(self, tensor: torch.Tensor) -> None:
        if is_small(tensor) or tensor.untyped_storage().resizable():
            return
        if not (_has_sole_use(tensor) and tensor.is_contiguous()):
            return
        if any(tensor.const_data_ptr() in mapping for mapping in self._mappings):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()

    @cached_property
    def _mappings(self) -> list[range]:
        found = []
        for mapping in getattr(psutil.Process(), "memory_maps", lambda grouped: [])(grouped=False):  # None on macOS.
            if mapping.perms in ("rw-p", "wc") and (path := Path(mapping.path)).is_file():  # Linux's and Windows's.
                with suppress(OSError), path.open("rb") as file:
                    if _CHECKPOINT.match(file.read(10)):
                        start = int(mapping.addr.split("-")[0], 16)
                        found.append(range(start, start + getattr(mapping, "size", mapping.rss)))
        return found
