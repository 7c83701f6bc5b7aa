"""Loads and stores of words through device addresses, which lavapipe from Mesa 26 turns into plain CPU vectors."""

from collections.abc import Sequence
from functools import reduce

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Size, below, terms
from lahar.shaders.codegen.functions import convert
from lahar.shaders.kernel import Access, Slot
from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import BOOL, F32, U32, U64, Capability, Glsl, Op, Storage
from lahar.shaders.spirv.language import Builder, Var
from lahar.shaders.spirv.workgroup import from_lane, permuted


class Addresses:
    """It adds the tensors that it reaches to `slots`."""

    def __init__(self, k: Builder, slots: list[Slot]) -> None:
        self._k, self._slots = k, slots
        # Made here, outside all loops: lavapipe stops seeing a value as constant if it is made in one and used after.
        self._is_lane = [k.index(k.lane).equals(lane) for lane in range(k.lanes)]

    def load(self, tensor: int, index: Size, count: Size, exists: bool, dtype: DType = F32) -> Var:
        k = self._k
        first = index - k.lane
        in_step = k.lanes == k.target.subgroup and not k.varies(first)
        index = first if in_step else index
        if below(index, count) or (exists and not k.varies(index)):
            position, offset = self._split(index)
        elif in_step:  # A vector may hang over either end of its tensor, so memory has a margin (`Target.margin`).
            position, offset = k.index(index + k.lanes).call(Glsl.UMin, k.last(count) + k.lanes) - k.lanes, 0
        else:
            position, offset = k.index(index).call(Glsl.UMin, k.last(count)), 0

        def loaded(type_: int, pointer: int) -> int:
            return k.pure(Op.Load, type_, pointer, assembler.ACCESS_ALIGNED, 4)

        if not in_step:
            return Var(k, loaded(k.module.scalar(dtype), self._address(tensor, position, offset, dtype)), dtype)
        # Lavapipe gathers a load by each lane one scalar at a time. If instead all lanes load all the elements and
        # each keeps its own, LLVM sees constant masks over neighbouring loads, and emits a single vector load.
        # Asking for four at a time gives the same code, and compiles sooner.
        four, elements = k.module.vector(dtype, 4), list[Var]()
        for start in range(offset, offset + k.lanes, 4):
            pointer = self._address(tensor, position, start, dtype)
            vector = loaded(four, k.pure(Op.Bitcast, k.module.pointer(Storage.PhysicalStorageBuffer, four), pointer))
            elements += (k.part(vector, i, dtype) for i in range(4))
        return self._one_each(elements)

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
        position += lane * 2
        if apart != 0:
            position += second.select(k.index(apart), k.index(0))
        a, b = (x and (x if x.id in k.agreed else from_lane(x, 0)) for x in conditions)
        if (a and a.id) != (b and b.id):
            a = second.select(b or k.constant(True, BOOL), a or k.constant(True, BOOL))
        with k.when(a or self._own_block()):
            k.statement(Op.Store, self._address(tensor, position, offset // 2, U64), pair, assembler.ACCESS_ALIGNED, 8)

    def after_all(self, values: Sequence[Var]) -> Var:
        """The first of the values that are about to be stored, made to depend on all the others.

        LLVM would sink each value's arithmetic down to its own store, and spill everything that was loaded for it.
        """
        k = self._k
        first, *others = (k.op(Op.Bitcast, U32, x) for x in values)
        return k.op(Op.Bitcast, F32, first | reduce(Var.__or__, others) & self._k.hidden_zero())

    def _own_block(self) -> Var | None:
        """A condition that always holds, for a store that would otherwise share a basic block with all the rest.

        LLVM's time grows faster than a block does. AVX2 has no scatter, so there a store is a branch already.
        """
        return self._k.hidden_zero().equals(0) if self._k.target.has_scatter else None

    def _one_each(self, values: Sequence[Var]) -> Var:
        """Gives each lane the value of its own number."""
        result = values[0]
        for is_lane, value in zip(self._is_lane[1:], values[1:], strict=True):
            result = is_lane.select(value, result)
        return result

    def _split(self, index: Size) -> tuple[Var, int]:
        """The constant part of an index is kept apart, where it can become part of the CPU's instruction."""
        offset = terms(index).get((), 0)
        return (self._k.index(index - offset), offset) if offset >= 0 else (self._k.index(index), 0)

    def _address(self, tensor: int, position: Var, offset: int, dtype: DType = F32) -> int:
        k, module = self._k, self._k.module
        module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        halves = f"address{tensor} low", f"address{tensor} high"

        def start() -> int:
            words = [k.pushed(half).id for half in halves]
            if (slot := Slot(tensor, Access.ADDRESS, word=k.parameters.index(halves[0]))) not in self._slots:
                self._slots.append(slot)
            base = k.pure(Op.Bitcast, module.scalar(U64), k.pure(Op.CompositeConstruct, module.vector(U32, 2), *words))
            address = Var(k, base, U64) + k.op(Op.SConvert, U64, position) * 4
            block = module.pointer(Storage.PhysicalStorageBuffer, module.block(module.scalar(dtype), dtype.itemsize))
            return k.pure(Op.ConvertUToPtr, block, address.id)

        pointer = module.pointer(Storage.PhysicalStorageBuffer, module.scalar(dtype))
        array = k.once((halves, position.id, dtype), start)
        return k.pure(Op.AccessChain, pointer, array, module.word(0), module.word(offset))
