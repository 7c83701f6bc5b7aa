"""A compiled kernel, as plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from lahar.graphs.sizes import Size, Symbol


class Access(Enum):
    BUFFER = auto()
    TEXELS = auto()
    """An RGBA32F uniform texel buffer."""
    ADDRESS = auto()
    """A device address, in two words of the push constants."""


class Slot(NamedTuple):
    """One way in which a kernel reaches a tensor. Tensor 0 is the result, and the rest are the step's operands."""

    tensor: int
    access: Access
    page: int = 0
    word: int = 0


class Window(NamedTuple):
    """How a tensor past the binding limit is bound: `pages` bindings in a row, over `length` elements from `start`."""

    pages: int
    start: Symbol
    length: Symbol
    group: Symbol
    reach: set[Size]
    """The indices of the elements that workgroup `group` may touch."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its launch is one-dimensional and may be cut anywhere: `first` is the number of a dispatch's first workgroup."""

    name: str
    spirv: bytes = field(repr=False)
    slots: tuple[Slot, ...]
    """Those that are descriptors take binding numbers in this order."""
    parameters: tuple[Size, ...]
    """What each word of the push constants holds."""
    groups: Size
    first: Symbol
    lanes: int
    subgroup: int = 0
    """The size of subgroup that it relies on, if any."""
    shared_bytes: int = 0
    serial: Size = 0
    """Unless it is 0, each run of this many workgroups reads what the one before it wrote."""
    iterations: Size = 0
    """How many times its loops turn in one invocation."""
    windows: dict[int, Window] = field(default_factory=dict)

    @cached_property
    def descriptors(self) -> tuple[Access, ...]:
        return tuple(slot.access for slot in self.slots if slot.access is not Access.ADDRESS)
