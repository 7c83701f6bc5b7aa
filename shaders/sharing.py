"""How the lanes of a workgroup pass values to one another: by shuffles, and through shared memory."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from lahar.graphs.primitives import DType
from lahar.graphs.sizes import Size
from lahar.shaders import spirv
from lahar.shaders.language import Builder, Var
from lahar.shaders.spirv import U32, Capability, Op, Scope, Storage


class Shared:
    """An array of `count` vectors, of `width` elements each, that a workgroup shares."""

    def __init__(self, k: Builder, dtype: DType, count: int, width: int = 1) -> None:
        self._k, self._dtype, self._width, self._type = k, dtype, width, k.module.vector(dtype, width)
        array = k.module.type(Op.TypeArray, self._type, k.module.word(count))
        self._variable = k.module.variable(Storage.Workgroup, array)
        k.shared_bytes += count * width * max(dtype.itemsize, 4)
        self.access = [spirv.ACCESS_NON_PRIVATE] if _vulkan_memory_model(k) else []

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


def barrier(k: Builder) -> None:
    semantics = spirv.ACQUIRE_RELEASE_WORKGROUP_MEMORY | spirv.MAKE_AVAILABLE_AND_VISIBLE * _vulkan_memory_model(k)
    k.statement(Op.ControlBarrier, *map(k.module.word, (Scope.Workgroup, Scope.Workgroup, semantics)))


def shuffle(value: Var, lane: Size, op: Op = Op.GroupNonUniformShuffle) -> Var:
    """The value that another lane of the subgroup holds."""
    k = value.k
    assert k.subgroup, "the kernel must have required its subgroups"
    k.module.capabilities |= {Capability.GroupNonUniformShuffle}
    return k.native(op, value.dtype, k.constant(Scope.Subgroup, U32), value, k.index(lane))


def fold_lanes(fold: Callable[[Var, Var], Var], values: Sequence[Var], lanes: int, stride: int = 1) -> list[Var]:
    """Folds each value over a team of `lanes`, which lie `stride` apart. Every lane of a team gets the same results.

    A subgroup's own minimum and maximum may drop NaN, so this shuffles, which is what GPUs do for floats anyway.
    """
    k, end, values = values[0].k, lanes * stride, list(values)
    while stride < min(end, k.subgroup) and values[0].dtype.itemsize <= 4:
        values = [fold(x, shuffle(x, stride, Op.GroupNonUniformShuffleXor)) for x in values]
        stride *= 2
    while stride < end:
        dtype, count = values[0].dtype, min(end // stride, 8)
        shared = k.once(("folding", dtype, len(values)), partial(Shared, k, dtype, len(values) * k.lanes))
        starts = range(0, len(values) * k.lanes, k.lanes)
        for start, value in zip(starts, values, strict=True):
            shared[start + k.lane] = [value]
        barrier(k)
        first = k.lane // (stride * count) * (stride * count) + k.lane % stride
        values = [reduce(fold, (shared[start + first + i * stride][0] for i in range(count))) for start in starts]
        barrier(k)
        stride *= count
    return values


def _vulkan_memory_model(k: Builder) -> bool:
    """Under it, other lanes see only the accesses that say so."""
    return Capability.VulkanMemoryModel in k.module.capabilities
