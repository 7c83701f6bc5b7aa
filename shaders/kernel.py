"""A compiled kernel and its launch, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from lahar.graphs.ir.sizes import Size

SIZES_BINDING = 0
"""The binding of a kernel's uniform buffer of sizes, if it has one. Its tensors take the numbers after that."""


class Access(Enum):
    BUFFER = auto()
    TEXELS = auto()
    """An RGBA32F uniform texel buffer."""
    ADDRESS = auto()
    """A device address, in two words of the push constants."""


class Slot(NamedTuple):
    """One way in which a kernel reaches a tensor. Tensors are numbered as in `Step.tensors`, results first."""

    tensor: int
    access: Access
    page: int = 0
    word: int = 0


class Window(NamedTuple):
    """How a tensor past the binding limit is bound: `pages` bindings in a row, over a part that each launch picks."""

    pages: int
    wave: Size
    group: Size
    reach: set[Size]
    """The indices of the elements that workgroup `group` of `wave` may touch."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled kernel, launched as `waves` runs of `groups` workgroups.

    The waves run in order, and each may be cut into dispatches anywhere.
    """

    name: str
    spirv: bytes = field(repr=False)
    slots: tuple[Slot, ...]
    """How the kernel reaches its tensors. The slots that are descriptors take binding numbers in this order."""
    parameters: tuple[str, ...]
    """What each word of the push constants holds, by name."""
    sizes: tuple[Size, ...]
    """What each word of the kernel's uniform buffer holds."""
    groups: Size
    lanes: int
    waves: Size = 1
    subgroup: int = 0
    """The size of subgroup that the kernel relies on, or 0."""
    shared_bytes: int = 0
    iterations: Size = 0
    """The most iterations that one invocation's loops take in all."""
    windows: dict[int, Window] = field(default_factory=dict)
    entry: str = "main"
    first_binding: int = 1
    """The binding number of the first tensor. In Lahar's own kernels, binding 0 is for the sizes."""

    @cached_property
    def descriptors(self) -> tuple[Access, ...]:
        return tuple(slot.access for slot in self.slots if slot.access is not Access.ADDRESS)


class Launch(NamedTuple):
    """A dispatch without the memory of its tensors, which the planner adds. `Dispatch` explains the fields."""

    kernel: Kernel
    groups: int
    constants: tuple[int, ...]
    sizes: tuple[Size, ...]
    limits: tuple[Size, ...]
    windows: dict[int, tuple[int, int]]
    """The first element and the number of elements to bind, for tensors that are bound in part."""
    lengths: Mapping[int, int] = {}
    """The bytes to bind, for tensors whose length the kernel may ask for."""
    planes: tuple[int, int] = (1, 1)


class NeedsExactSizes(Exception):
    """Something that a recording fixes, such as the part of a tensor that is bound, changes within the bucket."""
