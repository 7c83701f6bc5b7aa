"""A device as the compiler sees it: plain data about its limits, features and faults."""

from dataclasses import dataclass
from typing import Literal

from lahar.graphs.ir.sizes import Size, ceil_div

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """What the passes and the kernels may know of a device. The defaults are what Vulkan 1.2 guarantees."""

    family: Literal["host", "software", "gpu"] = "gpu"
    """Which kernels suit the device. A software driver runs a subgroup as the lanes of one CPU vector."""

    identity: str = ""
    """The device and its driver, under which tuning is kept."""

    precision: str = "fp32"
    """The model's choice. With "fp16", what matmuls read is stored in half the bytes."""

    widths: tuple[str, ...] = ()
    """The device's types among "int8", "float16", "int64" and "float64". Others are emulated, but not float64 math."""

    staged: bool = True
    """Whether tensors reach the device through staging, since its memory cannot be mapped."""

    allocation_bytes: int = 1024 * MIB
    """The largest allocation."""
    binding_bytes: int = 128 * MIB
    """The most of a buffer that one binding reaches."""
    alignment: int = 256
    bindings: int = 4
    """How many storage buffers a kernel may bind."""
    push_words: int = 32
    """How many 32-bit push constants a kernel may have."""
    groups: int = 65535
    """The most workgroups in one dispatch."""
    lanes: int = 128
    """The most invocations in one workgroup."""
    shared_bytes: int = 16384

    cores: int = 8
    """The number of multiprocessors or compute units. Each needs a workgroup or two to be busy."""

    core_speed: float = 0.5
    """A cautious guess at one core's speed, as a share of a whole CPU's."""

    subgroup: int = 1
    """A size of subgroup that a kernel can insist on, and shuffle within."""

    matrices: tuple[int, int, int] | None = None
    """The rows, columns and depth of a cooperative matmul of fp16 with fp32 accumulators."""

    attends_in_matrices: bool = True
    """Whether attention may use cooperative matrices too. NVIDIA's compiler for Turing gets that wrong."""

    dot_products: bool = False
    """Whether one instruction multiplies four pairs of signed bytes and adds them up (DP4a)."""

    accumulators: int = 64
    """How many accumulators a lane can hold beside its operands, without spilling or leaving too few lanes at work."""

    tile_area: int = 128 * 128
    """How many outputs a workgroup's tile of a matmul may have, before the driver's code for it gets slow."""

    preserves_nan: bool = False
    """Whether a kernel may ask that NaN, infinities and signed zeros be kept."""

    preserves_fp16_denormals: bool = False
    """Whether a kernel may ask that fp16 values below 2⁻¹⁴ be kept."""

    packs_nonfinite: bool = True
    """Whether the driver converts infinity and NaN to fp16 correctly.

    SwiftShader makes an infinity NaN, and spills such a value into the other half of the word.
    """

    joins_words: bool = True
    """Whether a lane may make 64 bits out of two words. Lavapipe at AVX-512's width overruns its stack on that."""

    marks_read_only: bool = True
    """Whether read-only buffers may be marked so. MoltenVK fails to compile some kernels that have the mark."""

    marks_exact: bool = True
    """Whether `NoContraction` is cheap.

    MoltenVK makes each operation with that mark a call that Metal may not optimise.
    """

    unrolls: bool = True
    """Whether the driver may unroll loops. A software driver would take far longer to compile, and gain nothing."""

    texels: bool = False
    """Whether texel buffers are a fast way in, and as long as any binding."""

    uniform_pointers: bool = False
    """Whether loads from a device address that all lanes share are the fast way in, as on lavapipe from Mesa 26."""

    loop_iterations: int | None = None
    """The driver's limit on a kernel's iterations in all. Lavapipe in Mesa 22 silently ends loops after 65,535."""

    # What follows from the family. Other code asks these questions, and only kernel selection tests `family` by name.

    @property
    def runs_kernels(self) -> bool:
        """Whether steps become kernels. On the host, NumPy evaluates each step on row-major arrays."""
        return self.family != "host"

    @property
    def stages_operands(self) -> bool:
        """Whether a matmul loads each element once, into shared memory. Padding or dequantising it there is cheap."""
        return self.family == "gpu"

    def tiles_attention(self, head: int) -> bool:
        """Whether attention in one kernel beats two matmuls for any number of queries.

        A software driver unrolls the head, and would take seconds to compile a wider one for little gain.
        """
        return self.family == "gpu" or (self.uniform_pointers and head <= 128)

    @property
    def needs_many_workgroups(self) -> bool:
        """Whether extra passes, such as split-K's, pay for themselves by keeping more cores busy."""
        return self.family == "gpu"

    @property
    def subgroup_is_simd(self) -> bool:
        """Whether a subgroup is one CPU vector, which loads best from neighbouring addresses and has slow barriers."""
        return self.family == "software"

    @property
    def divides_exactly(self) -> bool:
        """Whether a float quotient is correctly rounded. A GPU multiplies by an approximate reciprocal."""
        return self.family != "gpu"

    @property
    def relative_speed(self) -> float:
        """A cautious guess at the device's speed, as a multiple of a CPU's. It sets how much one submission holds."""
        return self.cores * self.core_speed if self.family == "gpu" else 1

    @property
    def machine_balance(self) -> int:
        """About how many multiply-adds the device does in the time that one float takes to come from memory."""
        return 16 if self.family == "software" else 32

    @property
    def dispatch_cost(self) -> int:
        """About how many multiply-adds the device loses to a dispatch and its barrier."""
        return 2_000_000 if self.family == "software" else 500_000 * self.cores

    @property
    def simd_accumulators(self) -> int:
        """How many vectors a software driver's matmul keeps: three quarters of AVX2's 16 registers or AVX-512's 32."""
        return 24 if self.subgroup == 16 else 12

    @property
    def has_scatter(self) -> bool:
        """Whether a software driver's store is one instruction, as with AVX-512, and not a branch for each lane."""
        return self.subgroup == 16

    def panel_width(self, columns: Size) -> int:
        """Returns how many columns of a weight are stored together: a tile's on a CPU, and about that on a GPU."""
        if self.family != "software" or not self.uniform_pointers:
            return 4 * self.subgroup if self.family == "software" else 64
        vectors, most = ceil_div(columns, self.subgroup), self.simd_accumulators // 6
        if not isinstance(vectors, int):
            return most * self.subgroup
        return int(max(ceil_div(vectors, max(ceil_div(vectors, most), 1)), 1)) * self.subgroup

    @property
    def vector_width(self) -> int:
        """How many neighbouring elements one load fetches, if the first is at a multiple of that number."""
        if self.uniform_pointers:
            return self.subgroup
        return 8 if (self.family, self.precision) == ("gpu", "fp16") else 4

    @property
    def margin(self) -> int:
        """How many bytes before and after an allocation must be readable, since a CPU vector is loaded whole."""
        return 256 if self.uniform_pointers else 0

    @property
    def max_operands(self) -> int:
        """How many tensors a step with one result may read. More than 8 addresses would crowd the push constants."""
        return min(self.bindings - 1, 8)

    @property
    def tensor_bytes(self) -> int:
        """The largest tensor that any step can reach all over, through the bindings that fusion leaves spare."""
        return min(self.allocation_bytes, (self.bindings - self.max_operands) * self.binding_bytes)

    @property
    def shard_bytes(self) -> int:
        """The largest shard of a larger tensor. It takes one binding, and fits an allocation with its rows aligned."""
        return min(self.binding_bytes, self.allocation_bytes // 2)

    def room_for(self, size: int) -> int:
        """Returns the bytes to set aside for a tensor, so that a vector load of its last element stays inside them."""
        return max(-(-size // self.alignment), 1) * self.alignment


HOST = Target(family="host", staged=False, alignment=16, allocation_bytes=1 << 62, bindings=16)
