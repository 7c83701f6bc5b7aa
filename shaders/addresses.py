"""Loads and stores of floats through device addresses, which lavapipe from Mesa 26 turns into plain CPU vectors."""

from lahar.graphs.sizes import Size, below, ceil_div, multiple_of, terms
from lahar.shaders import spirv
from lahar.shaders.functions import convert
from lahar.shaders.kernel import Access, Slot
from lahar.shaders.language import Builder, Var
from lahar.shaders.spirv import F32, I32, U32, U64, Capability, Glsl, Op, Storage


class Addresses:
    """It adds the tensors that it reaches to `slots`."""

    def __init__(self, k: Builder, slots: list[Slot]) -> None:
        self._k, self._slots = k, slots
        # Made here, outside all loops: lavapipe stops seeing a value as constant if it is made in one and used after.
        self._is_lane = [k.index(k.lane).equals(lane) for lane in range(k.lanes)]

    def load(self, tensor: int, index: Size, count: Size, exists: bool) -> Var:
        k = self._k
        first = index - k.lane
        in_step = k.lanes == k.target.subgroup and not k.varies(first) and multiple_of(first, k.lanes)
        index = first if in_step else index
        if below(index, count) or (exists and not k.varies(index)):
            position, offset = self._split(index)
        else:
            last = k.last(ceil_div(count, k.lanes)) * k.lanes if in_step else k.last(count)
            position, offset = k.index(index).call(Glsl.UMin, last), 0

        def element(lane: int) -> Var:
            pointer = self._address(tensor, position, offset + lane)
            return Var(k, k.pure(Op.Load, k.module.scalar(F32), pointer, spirv.ACCESS_ALIGNED, 4), F32)

        # Lavapipe gathers a load by each lane one scalar at a time. If instead all lanes load all the elements and
        # each keeps its own, LLVM sees constant masks over neighbouring loads, and emits a single vector load.
        result = element(0)
        for lane in range(1, k.lanes if in_step else 1):
            result = self._is_lane[lane].select(element(lane), result)
        return result

    def store(self, index: Size, value: Var) -> None:
        self._k.statement(Op.Store, self._address(0, *self._split(index)), value.id, spirv.ACCESS_ALIGNED, 4)

    def _split(self, index: Size) -> tuple[Var, int]:
        """The constant part of an index is kept apart, where it can become part of the CPU's instruction."""
        offset = terms(index).get((), 0)
        return (self._k.index(index - offset), offset) if offset >= 0 else (self._k.index(index), 0)

    def _address(self, tensor: int, position: Var, offset: int) -> int:
        k, module = self._k, self._k.module
        module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        slot = next((slot for slot in self._slots if slot[:2] == (tensor, Access.ADDRESS)), None)
        if slot is None:
            self._slots.append(slot := Slot(tensor, Access.ADDRESS, word=len(k.parameters)))
            k.parameters += [0, 0]

        def start() -> int:
            words = [k.parameter(slot.word + half).id for half in (0, 1)]
            base = k.pure(Op.Bitcast, module.scalar(U64), k.pure(Op.CompositeConstruct, module.vector(U32, 2), *words))
            address = Var(k, base, U64) + convert(position.viewed(I32), U64) * 4
            block = module.pointer(Storage.PhysicalStorageBuffer, module.block(module.scalar(F32), 4))
            return k.pure(Op.ConvertUToPtr, block, address.id)

        pointer = module.pointer(Storage.PhysicalStorageBuffer, module.scalar(F32))
        array = k.once((slot, position.id), start)
        return k.pure(Op.AccessChain, pointer, array, module.word(0), module.word(offset))
