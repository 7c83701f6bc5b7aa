"""Loads and stores of words through device addresses, which lavapipe from Mesa 26 turns into plain CPU vectors."""

from collections.abc import Sequence
from functools import cache, reduce

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Size, below, terms
from lahar.shaders.codegen.functions import convert
from lahar.shaders.kernel import Access, Slot
from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import BOOL, F32, U32, U64, Capability, Glsl, Op, Storage
from lahar.shaders.spirv.language import Builder, Var
from lahar.shaders.spirv.workgroup import from_lane, permuted


class Addresses:
    """Emits a kernel's accesses by device address, and adds each tensor that it reaches to `slots`."""

    def __init__(self, k: Builder, slots: list[Slot]) -> None:
        self._k, self._slots = k, slots
        # Made here, outside all loops: lavapipe stops seeing a value as constant if it is made in one and used after.
        self._is_lane = [k.index(k.lane).equals(lane).id for lane in range(k.lanes)]
        self._shared_part = cache(self._without_lane)

    def load(self, tensor: int, index: Size, count: Size, exists: bool, dtype: DType = F32) -> Var:
        """Loads the element at `index` of a tensor of `count`. With `exists`, the caller guarantees lane 0's index."""
        k = self._k
        offset = terms(index).get((), 0)
        base, is_contiguous, shared = self._shared_part(index - offset)
        if (exists and shared) or below(base + offset, count):
            position, offset = (k.index(base), offset) if offset >= 0 else (k.index(base + offset), 0)
        elif (
            is_contiguous
        ):  # A vector may hang over either end of its tensor, so memory has a margin (`Target.margin`).
            position, offset = (
                k.index(base + (offset + k.lanes)).call(Glsl.UMin, k.last_index(count) + k.lanes) - k.lanes,
                0,
            )
        else:
            position, offset = k.index(index).call(Glsl.UMin, k.last_index(count)), 0
        array = self._array(tensor, [position], dtype)
        load = self._load_vector if is_contiguous else self._load_one
        return k.once(("load", array, offset, is_contiguous), lambda: Var(k, load(array, offset, dtype), dtype))

    def _without_lane(self, index: Size) -> tuple[Size, bool, bool]:
        """Takes the lane's number out of an index, if the lanes load neighbouring elements.

        Returns the index that is left, whether the load is contiguous, and whether all lanes agree on that index.

        Returns the index that is left, whether they are in step, and whether all lanes agree on that index.
        """
        k = self._k
        is_contiguous = k.lanes == k.target.subgroup and not k.varies(index - k.lane)
        return index - k.lane if is_contiguous else index, is_contiguous, is_contiguous or not k.varies(index)

    def _load_one(self, array: int, offset: int, dtype: DType) -> int:
        k, pointer = self._k, self._element(array, offset, dtype)
        return k.emit(Op.Load, k.module.scalar(dtype), pointer, assembler.ACCESS_ALIGNED, 4)

    def _load_vector(self, array: int, offset: int, dtype: DType) -> int:
        """Gives each lane the element that lies as far past `offset` as its own number says.

        Lavapipe gathers a load by each lane one scalar at a time. If instead all lanes load all the elements and
        each keeps its own, LLVM sees constant masks over neighbouring loads, and emits a single vector load.
        Asking for four at a time gives the same code, and compiles sooner.
        """
        emit, module, result = self._k.emit, self._k.module, 0
        scalar, four = module.scalar(dtype), module.vector(dtype, 4)
        to_four, extract, select = module.pointer(Storage.PhysicalStorageBuffer, four), Op.CompositeExtract, Op.Select
        for lane, is_lane in enumerate(self._is_lane):
            if not lane % 4:
                pointer = emit(Op.Bitcast, to_four, self._element(array, offset + lane, dtype))
                loaded = emit(Op.Load, four, pointer, assembler.ACCESS_ALIGNED, 4)
            element = emit(extract, scalar, loaded, lane % 4)
            result = emit(select, scalar, is_lane, element, result) if lane else element
        return result

    def reload(self, index: Size) -> Var:
        k, pointer = self._k, self._address(0, *self._split(index))
        return Var(k, k.emit(Op.Load, k.module.scalar(F32), pointer, assembler.ACCESS_ALIGNED, 4), F32)

    def store(self, tensor: int, index: Size, value: Var) -> None:
        self._k.statement(Op.Store, self._address(tensor, *self._split(index)), value.id, assembler.ACCESS_ALIGNED, 4)

    def store_two(
        self, tensor: int, firsts: Sequence[Size], vectors: Sequence[Var], conditions: Sequence[Var | None]
    ) -> None:
        """Stores two vectors at about the price of one. Lane 0's condition decides for each.

        Lavapipe scatters every store, and a CPU's scatter costs as much for a 32-bit element as for a 64-bit one. So
        each lane stores two neighbours as one. With 4 lanes:

            vectors   a0 a1 a2 a3   b0 b1 b2 b3
            lanes     \\_0_/ \\_1_/   \\_2_/ \\_3_/
        """
        k, half = self._k, self._k.lanes // 2
        lane = k.index(k.lane)
        second = lane > half - 1

        def pick(parity: int) -> Var:
            first, other = (permuted(x, lambda lane: (2 * lane + parity) % k.lanes) for x in vectors)
            return second.select(other, first)

        # A bitcast from a vector of two would be shorter, but see `Target.joins_words`.
        low, high = (convert(k.op(Op.Bitcast, U32, pick(parity)), U64) for parity in (0, 1))
        pair = k.native(Op.BitwiseOr, U64, high << 32, low).id
        apart = firsts[1] - firsts[0] - k.lanes
        position, offset = self._split(firsts[0])
        own = lane * 2 if apart == 0 else lane * 2 + second.select(k.index(apart), k.index(0))
        a, b = (x and (x if x.id in k.uniform_conditions else from_lane(x, 0)) for x in conditions)
        if (a and a.id) != (b and b.id):
            a = second.select(b or k.constant(True, BOOL), a or k.constant(True, BOOL))
        with k.when(a or self._opaque_true()):
            pointer = self._element(self._array(tensor, [position, own], U64), offset // 2, U64)
            k.statement(Op.Store, pointer, pair, assembler.ACCESS_ALIGNED, 8)

    def depending_on_all(self, values: Sequence[Var]) -> Var:
        """Returns the first of the values that are about to be stored, made to depend on all the others.

        LLVM would sink each value's arithmetic down to its own store, and spill everything that was loaded for it.
        """
        k = self._k
        first, *others = (k.op(Op.Bitcast, U32, x) for x in values)
        return k.op(Op.Bitcast, F32, first | reduce(Var.__or__, others) & self._k.hidden_zero())

    def _opaque_true(self) -> Var | None:
        """Returns a condition that always holds, which gives a store its own basic block. Returns None if it has one.

        LLVM's time grows faster than a block does. AVX2 has no scatter, so there a store is a branch already.
        """
        return self._k.hidden_zero().equals(0) if self._k.target.has_scatter else None

    def _split(self, index: Size) -> tuple[Var, int]:
        """Splits an index into a register and a constant offset, which can become part of the CPU's instruction."""
        offset = terms(index).get((), 0)
        return (self._k.index(index - offset), offset) if offset >= 0 else (self._k.index(index), 0)

    def _address(self, tensor: int, position: Var, offset: int, dtype: DType = F32) -> int:
        return self._element(self._array(tensor, [position], dtype), offset, dtype)

    def _element(self, array: int, offset: int, dtype: DType) -> int:
        module = self._k.module
        pointer = module.pointer(Storage.PhysicalStorageBuffer, module.scalar(dtype))
        return self._k.emit(Op.AccessChain, pointer, array, module.word(0), module.word(offset))

    def _array(self, tensor: int, position: Sequence[Var], dtype: DType) -> int:
        """Returns a pointer to a tensor's elements from the sum of `position` on.

        A term that varies by lane comes last.
        """
        k, module = self._k, self._k.module

        def start() -> int:
            module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
            halves = f"address{tensor} low", f"address{tensor} high"
            words = [k.push_constant(half).id for half in halves]
            if (slot := Slot(tensor, Access.ADDRESS, word=k.parameters.index(halves[0]))) not in self._slots:
                self._slots.append(slot)
            base = k.pure(Op.Bitcast, module.scalar(U64), k.pure(Op.CompositeConstruct, module.vector(U32, 2), *words))
            address = sum((k.op(Op.SConvert, U64, part) * 4 for part in position), Var(k, base, U64))
            block = module.pointer(Storage.PhysicalStorageBuffer, module.block(module.scalar(dtype), dtype.itemsize))
            return k.pure(Op.ConvertUToPtr, block, address.id)

        return k.once(("array", tensor, dtype, *[part.id for part in position]), start)
