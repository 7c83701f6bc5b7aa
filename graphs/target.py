"""A device as the compiler sees it: plain data about its limits, features and faults."""

from dataclasses import dataclass
from typing import Literal

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """The defaults are what Vulkan 1.2 guarantees."""

    family: Literal["host", "software", "gpu"] = "gpu"
    """Which kernels suit it. A software driver runs a subgroup as the lanes of one CPU vector."""

    dtypes: frozenset[str] = frozenset({"float32", "int32", "uint32"})
    staged: bool = True
    """Whether tensors reach the device through staging, since its memory cannot be mapped."""

    allocation_bytes: int = 1024 * MIB
    binding_bytes: int = 128 * MIB
    alignment: int = 256
    bindings: int = 4
    push_words: int = 32
    groups: int = 65535
    subgroup: int = 1

    preserves_nan: bool = False
    """Whether a kernel may ask that NaN, infinities and signed zeros be kept."""

    uniform_pointers: bool = False
    """Whether loads from a device address that all lanes share are the fast way in, as on lavapipe from Mesa 26."""

    loop_iterations: int | None = None
    """Lavapipe in Mesa 22 silently ends a kernel's loops after 65,535 iterations in all."""

    @property
    def quantum(self) -> int:
        """How many neighbouring elements one load fetches, if the first is at a multiple of that number."""
        return self.subgroup if self.uniform_pointers else 4

    @property
    def operands(self) -> int:
        """How many tensors one step may read. More than 8 device addresses would crowd the push constants."""
        return min(self.bindings - 1, 8)


HOST = Target(family="host", staged=False, alignment=16, allocation_bytes=1 << 62, bindings=16)
