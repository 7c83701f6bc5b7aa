"""How the lanes of a workgroup exchange values: subgroup (warp) shuffles, shared memory and barriers."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Size
from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import BOOL, U32, Capability, Op, Scope, Storage
from lahar.shaders.spirv.language import Builder, Var


class Shared:
    """An array in workgroup shared memory, of `count` vectors with `width` elements each.

    Indexing loads or stores one whole vector. Other lanes see a store only after a `barrier`.
    """

    def __init__(self, k: Builder, dtype: DType, count: int, width: int = 1) -> None:
        self._k, self._dtype, self._width, self._type = k, dtype, width, k.module.vector(dtype, width)
        array = k.module.type(Op.TypeArray, self._type, k.module.word(count))
        self._variable = k.module.variable(Storage.Workgroup, array)
        k.shared_bytes += count * width * max(dtype.itemsize, 4)
        self.access = [assembler.ACCESS_NON_PRIVATE] if _vulkan_memory_model(k) else []

    def pointer(self, index: Size) -> int:
        pointer = self._k.module.pointer(Storage.Workgroup, self._type)
        return self._k.pure(Op.AccessChain, pointer, self._variable, self._k.index(index).id)

    def __getitem__(self, index: Size) -> list[Var]:
        k, loaded = self._k, self._k.emit(Op.Load, self._type, self.pointer(index), *self.access)
        if self._width == 1:
            return [Var(k, loaded, self._dtype)]
        return [k.part(loaded, number, self._dtype) for number in range(self._width)]

    def __setitem__(self, index: Size, values: Sequence[Var]) -> None:
        self._k.statement(Op.Store, self.pointer(index), self._k.vector(values), *self.access)


def barrier(k: Builder, scope: Scope = Scope.Workgroup) -> None:
    """Waits for every lane of the workgroup, and makes their stores to shared memory visible (`__syncthreads`).

    One among the lanes of a subgroup (`__syncwarp`) costs next to nothing.
    """
    semantics = (
        assembler.ACQUIRE_RELEASE_WORKGROUP_MEMORY | assembler.MAKE_AVAILABLE_AND_VISIBLE * _vulkan_memory_model(k)
    )
    k.statement(Op.ControlBarrier, *map(k.module.word, (scope, scope, semantics)))


def shuffle(value: Var, lane: Size, op: Op = Op.GroupNonUniformShuffle) -> Var:
    """Returns `value` as another lane of the subgroup holds it. With ShuffleXor as `op`, `lane` is an XOR mask."""
    k = value.k
    assert k.subgroup, "the kernel must have required its subgroups"
    if value.dtype == BOOL:  # Lavapipe would shuffle it through memory, in a loop.
        return shuffle(value.select(k.constant(1, U32), 0), lane, op).equals(1)
    k.module.capabilities |= {Capability.GroupNonUniformShuffle}
    return k.native(op, value.dtype, k.constant(Scope.Subgroup, U32), value, k.index(lane))


def from_lane(value: Var, lane: int) -> Var:
    """Returns a value as one fixed lane of the subgroup holds it."""
    return value.k.broadcast(value, lane) if _shuffles_slowly(value.k) else shuffle(value, lane)


def _shuffles_slowly(k: Builder) -> bool:
    """Whether shuffles are best avoided. Past AVX2's width, lavapipe shuffles through memory in a loop."""
    return k.is_one_vector and k.lanes > 8


def exchanged(value: Var, mask: int) -> Var:
    """Returns a value as the lane `lane ^ mask` holds it."""
    if not _shuffles_slowly(value.k):
        return shuffle(value, mask, Op.GroupNonUniformShuffleXor)
    return _from_lanes(value, [lane ^ mask for lane in range(value.k.subgroup)])


def permuted(value: Var, source: Callable[[Size], Size]) -> Var:
    """Returns a value as the lane `source(lane)` holds it, in a workgroup that is one subgroup."""
    if not _shuffles_slowly(value.k):
        return shuffle(value, source(value.k.lane))
    return _from_lanes(value, [int(source(lane)) for lane in range(value.k.subgroup)])


def _from_lanes(value: Var, sources: Sequence[int]) -> Var:
    """Emits a shuffle as a broadcast for each lane. LLVM turns the selects among them into one instruction."""
    k = value.k
    result, *others = (from_lane(value, lane) for lane in sources)
    for lane, other in enumerate(others, 1):
        result = k.index(k.lane).equals(lane).select(other, result)
    return result


def all_reduce(combine: Callable[[Var, Var], Var], values: Sequence[Var], lanes: int, stride: int = 1) -> list[Var]:
    """All-reduces each value over a row group of `lanes`, which lie `stride` apart. Each of them gets the results.

    Within a subgroup this is a butterfly of shuffles, and across subgroups it goes through shared memory. It avoids
    Vulkan's subgroup arithmetic, whose minimum and maximum may drop NaN.
    """
    k, end, values = values[0].k, lanes * stride, list(values)
    while stride < min(end, k.subgroup) and values[0].dtype.itemsize <= 4:
        values = [combine(x, exchanged(x, stride)) for x in values]
        stride *= 2
    while stride < end:  # Each round combines up to 8 partial results.
        dtype, count = values[0].dtype, min(end // stride, 8)
        shared = k.once(("all-reduce", dtype, len(values)), partial(Shared, k, dtype, len(values) * k.lanes))
        starts = range(0, len(values) * k.lanes, k.lanes)
        for start, value in zip(starts, values, strict=True):
            shared[start + k.lane] = [value]
        barrier(k)
        first = k.lane // (stride * count) * (stride * count) + k.lane % stride
        values = [reduce(combine, (shared[start + first + i * stride][0] for i in range(count))) for start in starts]
        barrier(k)
        stride *= count
    return values


def _vulkan_memory_model(k: Builder) -> bool:
    """Whether the kernel uses the Vulkan memory model, in which an access must be marked for other lanes to see it."""
    return Capability.VulkanMemoryModel in k.module.capabilities
