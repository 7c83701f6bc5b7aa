"""A kernel's loads and stores.

Kernels ask for single elements. Where the form of an index shows that its neighbours will be wanted too, they arrive
together: four as a vector or a texel, or one for each lane of a subgroup. Every load is clamped into its tensor, so a
kernel may compute on positions that do not exist, as long as it stores nothing from them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from lahar.graphs.primitives import DType
from lahar.graphs.sizes import Atom, Division, Size, Symbol, below, ceil_div, multiple_of, polynomial, product, terms
from lahar.shaders import spirv
from lahar.shaders.functions import convert, nearest_half, register_type
from lahar.shaders.kernel import Access, Slot, Window
from lahar.shaders.language import BOOL, F32, I32, U32, U64, Builder, Var
from lahar.shaders.spirv import Capability, Decoration, Glsl, Op, Storage


def without_remainders(index: Size) -> Size:
    """With each x % n as x - n * (x // n), so that splitting an index and joining it again cancels."""
    parts: dict[tuple[Atom, ...], int] = defaultdict(int)
    for atoms, coefficient in terms(index).items():
        for expanded, factor in terms(_expanded(atoms)).items():
            parts[expanded] += coefficient * factor
    return polynomial(parts)


@lru_cache(maxsize=1024)
def _expanded(atoms: tuple[Atom, ...]) -> Size:
    return product(
        without_remainders(atom.numerator - atom.numerator // atom.divisor * atom.divisor)
        if isinstance(atom, Division) and atom.remainder
        else atom.size
        for atom in atoms
    )


class Tensors:
    """Tensor 0 is the result. `pages` names those past the binding limit, and how many bindings each gets."""

    def __init__(self, k: Builder, tensors: Sequence[tuple[DType, Size]], pages: Mapping[int, int]) -> None:
        self._k, self._module = k, k.module
        self._dtypes, self._counts = [dtype for dtype, _ in tensors], [count for _, count in tensors]
        self._variables: dict[tuple[Slot, int], int] = {}
        # Made here, outside all loops: lavapipe stops seeing a value as constant if it is made in one and used after.
        self._is_lane = [k.index(k.lane).equals(lane) for lane in range(k.lanes if k.target.uniform_pointers else 0)]
        self.slots: list[Slot] = []
        self.windows = {n: Window(count, Symbol(f"start{n}"), Symbol(f"length{n}")) for n, count in pages.items()}
        self.reach: defaultdict[int, set[Size]] = defaultdict(set)

    def load(self, tensor: int, index: Size, *, exists: bool = False) -> Var:
        """`exists` promises that the first lane's element does, which saves a clamp in an inner loop."""
        index, dtype = without_remainders(index), self._dtypes[tensor]
        if self._k.target.uniform_pointers and dtype == F32 and tensor not in self.windows:
            return self._load_by_address(tensor, index, exists)
        offset = terms(index).get((), 0) % 4
        if dtype == F32 and multiple_of(index - offset, 4):
            return self._load_bound(tensor, index - offset, 4, offset)
        return convert(self._load_bound(tensor, index, 1, 0), register_type(dtype))

    def store(self, elements: Sequence[tuple[Size, Var, Var | None]], *, padded: bool) -> None:
        """Stores each (index, value, condition) in the result. If its rows are `padded`, a vector may overrun one."""
        indices = [without_remainders(index) for index, _, _ in elements]
        conditions = [condition and condition.id for _, _, condition in elements]
        place = 0
        while place < len(elements):
            index, condition = indices[place], elements[place][2]
            whole = multiple_of(index, 4) and indices[place : place + 4] == [index + i for i in range(4)]
            whole &= padded or len(set(conditions[place : place + 4])) == 1
            width = 4 if whole and self._dtypes[0] == F32 and not self._k.target.uniform_pointers else 1
            with self._k.when(condition):
                self._store(index, [value for _, value, _ in elements[place : place + width]])
            place += width

    def _store(self, index: Size, values: list[Var]) -> None:
        k, dtype = self._k, self._memory_type(0)
        if k.target.uniform_pointers and dtype == F32 and 0 not in self.windows:
            k.statement(Op.Store, self._address(0, *self._split(index)), values[0].id, spirv.ACCESS_ALIGNED, 4)
            return
        width = len(values)
        if width == 1:
            value = nearest_half(values[0]) if dtype == np.float16 else values[0]
            stored = convert(convert(value, register_type(dtype)), dtype).id
        else:
            stored = k.pure(Op.CompositeConstruct, k.module.vector(dtype, 4), *(value.id for value in values))
        for page, (position, _, on_page) in enumerate(self._pages(0, index, width)):
            with k.when(on_page):
                k.statement(Op.Store, self._element(Slot(0, Access.BUFFER, page), width, position), stored)

    # Through descriptors

    def _memory_type(self, tensor: int) -> DType:
        return np.dtype(np.uint8) if self._dtypes[tensor] == BOOL else self._dtypes[tensor]

    def _pages(self, tensor: int, index: Size, width: int) -> list[tuple[Var, Var | None, Var | None]]:
        """For each binding of a tensor: the position in it, the last that it has, and whether this is the one."""
        k = self._k
        position, count = k.index(index // width), ceil_div(self._counts[tensor], width)
        if not (window := self.windows.get(tensor)):
            return [(position, None if below(index // width, count) else self._last(count), None)]
        self.reach[tensor] |= {index, index + width - 1}
        position -= k.index(window.start.size) / width
        last = (k.index(window.length.size) - 1) / width
        if window.pages == 1:
            return [(position, last, None)]
        size = k.target.binding_bytes // self._dtypes[tensor].itemsize // width
        return [
            (position - start, (last - start).call(Glsl.SMin, size - 1), (position - start).viewed(U32) < size)
            for start in range(0, window.pages * size, size)
        ]

    def _last(self, count: Size) -> Var:
        """Even an empty tensor has room for one load."""
        return (
            self._k.index(max(count - 1, 0)) if isinstance(count, int) else self._k.index(count - 1).call(Glsl.SMax, 0)
        )

    def _load_bound(self, tensor: int, index: Size, width: int, component: int) -> Var:
        k, dtype = self._k, self._memory_type(tensor)
        type_, result = k.module.vector(dtype, width), None
        for page, (position, last, on_page) in enumerate(self._pages(tensor, index, width)):
            position = position if last is None else position.call(Glsl.UMin, last)
            # Lavapipe turns a buffer load into a scalar load for each lane, but fetches texels whole.
            if width == 4 and k.target.family == "software":
                image = k.pure(Op.Load, self._image_type(), self._variable(Slot(tensor, Access.TEXELS, page), 4))
                loaded = k.pure(Op.ImageFetch, type_, image, position.id)
            else:
                loaded = k.pure(Op.Load, type_, self._element(Slot(tensor, Access.BUFFER, page), width, position))
            if width > 1:
                loaded = k.pure(Op.CompositeExtract, k.module.scalar(dtype), loaded, component)
            value = convert(Var(k, loaded, dtype), register_type(dtype))
            result = value if result is None or on_page is None else on_page.select(value, result)
        assert result is not None
        return result

    def _element(self, slot: Slot, width: int, position: Var) -> int:
        pointer = self._module.pointer(
            Storage.StorageBuffer, self._module.vector(self._memory_type(slot.tensor), width)
        )
        return self._k.pure(Op.AccessChain, pointer, self._variable(slot, width), self._module.word(0), position.id)

    def _image_type(self) -> int:
        self._module.capabilities.add(Capability.SampledBuffer)
        return self._module.type(Op.TypeImage, self._module.scalar(F32), spirv.DIMENSION_BUFFER, 0, 0, 0, 1, 0)

    def _variable(self, slot: Slot, width: int) -> int:
        """A buffer that is read both by scalars and by vectors has two variables on one binding."""
        module, dtype = self._module, self._memory_type(slot.tensor)
        if (slot, width) not in self._variables:
            if slot.access is Access.TEXELS:
                variable = module.variable(Storage.UniformConstant, self._image_type())
            else:
                block = module.block(module.vector(dtype, width), dtype.itemsize * width)
                variable = module.variable(Storage.StorageBuffer, block)
                if slot.tensor:
                    module.decorate(variable, Decoration.NonWritable)
            if slot not in self.slots:
                self.slots.append(slot)
            descriptors = [other for other in self.slots if other.access is not Access.ADDRESS]
            module.decorate(variable, Decoration.DescriptorSet, 0)
            module.decorate(variable, Decoration.Binding, descriptors.index(slot))
            self._variables[slot, width] = variable
        return self._variables[slot, width]

    # Through device addresses

    def _load_by_address(self, tensor: int, index: Size, exists: bool) -> Var:
        k, count = self._k, self._counts[tensor]
        first = index - k.lane
        in_step = k.lanes == k.target.subgroup and not k.varies(first) and multiple_of(first, k.lanes)
        index = first if in_step else index
        if below(index, count) or (exists and not k.varies(index)):
            position, offset = self._split(index)
        else:
            last = self._last(ceil_div(count, k.lanes)) * k.lanes if in_step else self._last(count)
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

    def _split(self, index: Size) -> tuple[Var, int]:
        """The constant part of an index is kept apart, where it can become part of the CPU's instruction."""
        offset = terms(index).get((), 0)
        return (self._k.index(index - offset), offset) if offset >= 0 else (self._k.index(index), 0)

    def _address(self, tensor: int, position: Var, offset: int) -> int:
        k, module = self._k, self._module
        module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        slot = next((slot for slot in self.slots if slot[:2] == (tensor, Access.ADDRESS)), None)
        if slot is None:
            self.slots.append(slot := Slot(tensor, Access.ADDRESS, word=len(k.parameters)))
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
