"""A device as the compiler sees it: plain data about its limits, features and faults."""

from dataclasses import dataclass
from typing import Literal

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """The defaults are what Vulkan 1.2 guarantees."""

    family: Literal["host", "software", "gpu"] = "gpu"
    """Which kernels suit it. A software driver runs a subgroup as the lanes of one CPU vector."""

    identity: str = ""
    """The device and its driver, under which tuning is kept."""

    precision: str = "fp32"
    """The model's choice. With "fp16", what products read is stored in half the bytes."""

    widths: tuple[str, ...] = ()
    """Which of "int8", "float16", "int64" and "float64" it has. Words stand in, but not for float64's arithmetic."""

    staged: bool = True
    """Whether tensors reach the device through staging, since its memory cannot be mapped."""

    allocation_bytes: int = 1024 * MIB
    binding_bytes: int = 128 * MIB
    alignment: int = 256
    bindings: int = 4
    push_words: int = 32
    groups: int = 65535
    lanes: int = 128
    shared_bytes: int = 16384

    cores: int = 8
    """Its multiprocessors or compute units. It takes a workgroup or two for each to keep the device busy."""

    subgroup: int = 1
    """A size of subgroup that a kernel can insist on, and shuffle within."""

    matrices: tuple[int, int, int] | None = None
    """The rows, columns and depth of a cooperative product of half floats with float32 sums."""

    tallest_tile: int = 128
    """Some vendors have too few registers for the largest tiles."""

    preserves_nan: bool = False
    """Whether a kernel may ask that NaN, infinities and signed zeros be kept."""

    preserves_small_halves: bool = False
    """Whether it may ask that half floats below 2⁻¹⁴ be kept."""

    marks_read_only: bool = True
    """MoltenVK fails to compile some kernels whose buffers are marked."""

    unrolls: bool = True
    """Whether the driver may unroll loops. A software driver would take far longer to compile, and gain nothing."""

    texels: bool = False
    """Whether texel buffers are a fast way in, and as long as any binding."""

    uniform_pointers: bool = False
    """Whether loads from a device address that all lanes share are the fast way in, as on lavapipe from Mesa 26."""

    loop_iterations: int | None = None
    """Lavapipe in Mesa 22 silently ends a kernel's loops after 65,535 iterations in all."""

    @property
    def quantum(self) -> int:
        """How many neighbouring elements one load fetches, if the first is at a multiple of that number."""
        if self.uniform_pointers:
            return self.subgroup
        return 8 if (self.family, self.precision) == ("gpu", "fp16") else 4

    @property
    def operands(self) -> int:
        """How many tensors one step may read. More than 8 device addresses would crowd the push constants."""
        return min(self.bindings - 1, 8)


HOST = Target(family="host", staged=False, alignment=16, allocation_bytes=1 << 62, bindings=16)
