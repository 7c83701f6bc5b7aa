"""A kernel's loads and stores.

Kernels ask for single elements. Where the form of an index shows that its neighbours will be wanted too, they arrive
together: up to 16 bytes as a vector or a texel, or one for each lane of a subgroup. Every load is clamped into its
tensor, so a kernel may compute on positions that do not exist, as long as it stores nothing from them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.dtypes import DType, storage_type
from lahar.graphs.ir.sizes import Size, below, ceil_div, multiple_of, terms
from lahar.shaders.codegen import narrow_types
from lahar.shaders.codegen.addresses import Addresses
from lahar.shaders.codegen.functions import convert
from lahar.shaders.codegen.places import without_remainders
from lahar.shaders.kernel import SIZES_BINDING, Access, Slot, Window
from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import F32, U32, U64, Capability, Decoration, Glsl, Op, Scope, Storage
from lahar.shaders.spirv.language import Builder, Var


class Load(NamedTuple):
    """One load, of the `width` elements around an index."""

    tensor: int
    position: Size
    width: int


class Tensors:
    """Emits the accesses to a kernel's tensors, by their numbers, and collects the bindings that those need.

    The first `results` tensors are written. `pages` gives the number of bindings for each tensor that is past the
    binding limit.
    """

    def __init__(
        self, k: Builder, tensors: Sequence[tuple[DType, Size]], pages: Mapping[int, int], results: int = 1
    ) -> None:
        self._k, self._module, self._results = k, k.module, results
        self._dtypes, self._counts = [storage_type(dtype) for dtype, _ in tensors], [count for _, count in tensors]
        self._variables: dict[tuple[Slot, int, bool], int] = {}
        self.slots: list[Slot] = []
        self.pairs_stores = True
        """Whether two CPU vectors may be stored as one, which is faster but takes longer to compile."""
        self._unbound = {n for n in pages if k.target.uniform_pointers and n < results and self._dtypes[n] == F32}
        """The results that are too large to bind, and are reached by their addresses alone."""
        self.windows = {n: Window(x, k.wave, k.group, set()) for n, x in pages.items() if n not in self._unbound}
        self.loaded: Mapping[Load, Sequence[Var]] = {}
        """The `words` of loads that were made earlier (pipelining.py)."""
        self._recorded: dict[Load, None] | None = None
        self._addresses = Addresses(k, self.slots) if k.target.uniform_pointers else None

    def load(self, tensor: int, index: Size, *, exists: bool = False) -> Var:
        """Loads one element.

        With `exists`, the caller guarantees that lane 0's index is in bounds, which saves a clamp.
        """
        index, dtype = without_remainders(index), self._dtypes[tensor]
        if self._addresses and dtype == F32 and tensor not in self.windows:
            return self._addresses.load(tensor, index, self._counts[tensor], exists)
        if self._addresses and dtype.itemsize <= 4 and tensor >= self._results and tensor not in self.windows:
            each = 4 // dtype.itemsize
            if multiple_of(start := index - (part := terms(index).get((), 0) % each), each):
                words = ceil_div(self._counts[tensor], each)
                word = self._addresses.load(tensor, start // each, words, exists, U32 if each > 1 else dtype)
                return narrow_types.extract(word, part, dtype) if each > 1 else word

        # From a bound buffer, take the widest vector in which the element's place is known while building.
        for width in self._widths(dtype):
            offset = terms(index).get((), 0) % width
            if multiple_of(index - offset, width):
                return self._load(tensor, index - offset, width, offset)
        if dtype.itemsize >= 4:
            return self._load(tensor, index, 1, 0)
        return self._load(tensor, index, 4 // dtype.itemsize, self._k.index(index) & 4 // dtype.itemsize - 1)

    @contextmanager
    def recording_loads(self) -> Iterator[Iterable[Load]]:
        """Collects the loads from buffers that are made inside the block, in their order."""
        self._recorded = {}
        yield self._recorded
        self._recorded = None

    def words(self, load: Load) -> list[Var]:
        """Emits a load and returns all that it brings: whole elements, or words of narrower ones."""
        count = load.width // max(4 // self._dtypes[load.tensor].itemsize, 1)
        return [self._word(load, which) for which in range(count)]

    def reload(self, index: Size) -> Var:
        """Loads an element of the first result that this invocation may itself have stored, singly.

        It goes the way that such a store does, so the driver sees that the two may alias. It is never reused.
        """
        k, index, dtype, result = self._k, without_remainders(index), self._dtypes[0], None
        assert dtype.itemsize >= 4, "a narrower element is stored through another type than it is loaded through"
        if self._addresses and dtype == F32 and 0 not in self.windows:
            return self._addresses.reload(index)
        for page, (position, last, on_page) in enumerate(self._pages(0, index, 1)):
            pointer = self._element(0, page, dtype, 1, position if last is None else position.call(Glsl.UMin, last))
            value = Var(k, k.emit(Op.Load, k.module.scalar(dtype), pointer), dtype)
            result = value if result is None or on_page is None else on_page.select(value, result)
        assert result is not None
        return result

    def store(self, elements: Sequence[tuple[Size, Var, Var | None]], *, padded: bool, tensor: int = 0) -> None:
        """Stores each (index, value, condition) in a result. If its rows are `padded`, a vector may overrun one."""
        if self._addresses and self._dtypes[tensor] == F32 and len(elements) > 2:
            (index, _, condition), *rest = elements
            elements = [
                (index, self._addresses.depending_on_all([value for _, value, _ in elements]), condition),
                *rest,
            ]
        indices = [without_remainders(index) for index, _, _ in elements]
        conditions = [condition and condition.id for _, _, condition in elements]
        widths = [
            n for n in self._widths(self._dtypes[tensor]) if n <= self._k.target.vector_width and not self._addresses
        ]

        def is_whole(place: int, width: int) -> bool:
            run = slice(place, place + width)
            in_a_row = multiple_of(indices[place], width) and indices[run] == [indices[place] + i for i in range(width)]
            return in_a_row and (padded or len(set(conditions[run])) == 1)

        place = 0
        while place < len(elements):
            if self._store_vector(tensor, indices[place], *elements[place][1:], padded=padded):
                place += 1
                continue
            if self._store_two(tensor, indices[place : place + 2], elements[place : place + 2], padded):
                place += 2
                continue
            width = next((width for width in widths if is_whole(place, width)), 1)
            with self._k.when(elements[place][2]):
                self._store(tensor, indices[place], [value for _, value, _ in elements[place : place + width]])
            place += width

    def _store_vector(self, tensor: int, index: Size, value: Var, condition: Var | None, *, padded: bool) -> bool:
        """Tries to store a whole CPU vector as 64-bit scalars that all lanes share. Returns whether it did.

        With no scatter instruction, lavapipe takes a test and an address for each lane. It spares those only where the
        lanes agree on a place in a bound buffer.
        """
        k, is_whole = self._k, padded or condition is None or condition.id in self._k.uniform_conditions
        if not k.is_one_vector or k.diverged or k.target.has_scatter or tensor in self._unbound:
            return False
        if self._dtypes[tensor] != F32 or not is_whole or not k.starts_vector(first := index - k.lane):
            return False
        with k.when(condition and (condition if condition.id in k.uniform_conditions else k.broadcast(condition, 0))):
            lanes = [k.broadcast(value, lane) for lane in range(k.lanes)]
            halves = (k.vector(lanes[lane : lane + 2]) for lane in range(0, k.lanes, 2))
            pairs = [Var(k, k.pure(Op.Bitcast, k.module.scalar(U64), x), U64) for x in halves]
            k.statement(Op.Store, self._element(tensor, 0, U64, len(pairs), k.index(first // k.lanes)), k.vector(pairs))
        return True

    def _store_two(
        self, tensor: int, indices: Sequence[Size], elements: Sequence[tuple[Size, Var, Var | None]], padded: bool
    ) -> bool:
        """Tries to store two CPU vectors with one instruction, each whole or not at all. Returns whether it did."""
        k = self._k
        if not self._addresses or self._dtypes[tensor] != F32 or tensor in self.windows or len(indices) < 2:
            return False
        conditions = [condition for _, _, condition in elements]
        whole = padded or all(x is None or x.id in k.uniform_conditions for x in conditions)
        if not (self.pairs_stores and whole and all(k.starts_vector(index - k.lane) for index in indices)):
            return False
        firsts = [index - k.lane for index in indices]
        self._addresses.store_two(tensor, firsts, [value for _, value, _ in elements], conditions)
        return True

    def _widths(self, dtype: DType) -> list[int]:
        """Returns the numbers of elements that one load or store may move, largest first."""
        if self._k.target.subgroup_is_simd:
            return [4] if dtype == F32 or dtype.itemsize < 4 else []
        return [width for width in (16, 8, 4, *[2] * (dtype.itemsize == 2)) if width * dtype.itemsize <= 16]

    def _load(self, tensor: int, index: Size, width: int, component: int | Var) -> Var:
        """Loads the vector of `width` elements around `index`, and returns one component of it."""
        load, dtype = Load(tensor, index, width), self._dtypes[tensor]
        each = max(4 // dtype.itemsize, 1)
        which, part = divmod(component, each) if isinstance(component, int) else (0, component)
        if self._recorded is not None:
            self._recorded[load] = None
        word = self.loaded[load][which] if load in self.loaded else self._word(load, which)
        return narrow_types.extract(word, part, dtype) if each > 1 else word

    def _word(self, load: Load, which: int) -> Var:
        (tensor, index, width), k, dtype, result = load, self._k, self._dtypes[load.tensor], None
        unit, each = (dtype, 1) if dtype.itemsize >= 4 else (U32, 4 // dtype.itemsize)
        type_ = k.module.vector(unit, width // each)
        for page, (position, last, on_page) in enumerate(self._pages(tensor, index, width)):
            position = position if last is None else position.call(Glsl.UMin, last)
            # Lavapipe turns a buffer load into a scalar load for each lane, but fetches texels whole.
            if k.target.texels and (dtype, width) == (F32, 4):
                loaded = k.pure(Op.ImageFetch, type_, self._texels(Slot(tensor, Access.TEXELS, page)), position.id)
            else:
                loaded = k.pure(Op.Load, type_, self._element(tensor, page, unit, width // each, position))
            if k.prefetched is not None:
                k.prefetched.add(loaded)
            value = k.part(loaded, which, unit) if width > each else Var(k, loaded, unit)
            result = value if result is None or on_page is None else on_page.select(value, result)
        assert result is not None
        return result

    def _store(self, tensor: int, index: Size, values: list[Var]) -> None:
        k, dtype, width = self._k, self._dtypes[tensor], len(values)
        if self._addresses and dtype == F32 and tensor not in self.windows:
            self._addresses.store(tensor, index, values[0])
            return
        if (each := 4 // dtype.itemsize) > 1 and width > 1:
            values = [narrow_types.pack(values[start : start + each], dtype) for start in range(0, width, each)]
        elif each > 1 and {1: "int8", 2: "float16"}[dtype.itemsize] in k.target.widths:
            values = [convert(narrow_types.pack(values, dtype), np.dtype(f"u{dtype.itemsize}"))]
        elif each > 1:
            self._store_in_word(tensor, index, values[0])
            return
        stored = k.vector(values)
        for page, (position, _, on_page) in enumerate(self._pages(tensor, index, width)):
            with k.when(on_page):
                k.statement(Op.Store, self._element(tensor, page, values[0].dtype, len(values), position), stored)

    def _store_in_word(self, tensor: int, index: Size, value: Var) -> None:
        """Stores a narrow element with atomics, since other lanes may be storing the other parts of its word."""
        k, dtype = self._k, self._dtypes[tensor]
        each, bits = 4 // dtype.itemsize, 8 * dtype.itemsize
        shift = (k.index(index) & each - 1) * bits
        changes = {Op.AtomicAnd: k.constant((1 << bits) - 1, U32) << shift ^ -1}
        changes[Op.AtomicOr] = narrow_types.pack([value], dtype) << shift
        if Capability.VulkanMemoryModel in k.module.capabilities:
            k.module.capabilities.add(Capability.VulkanMemoryModelDeviceScope)
        order = k.module.word(Scope.Device), k.module.word(assembler.RELAXED)
        for page, (position, _, on_page) in enumerate(self._pages(tensor, index, each)):
            with k.when(on_page):
                for op, operand in changes.items():
                    k.emit(op, k.module.scalar(U32), self._element(tensor, page, U32, 1, position), *order, operand.id)

    def _pages(self, tensor: int, index: Size, width: int) -> list[tuple[Var, Var | None, Var | None]]:
        """For each binding of a tensor, returns the position in it, its last, and whether the index falls in it.

        The last position is None if no clamp is needed, and the condition is None if there is only one binding.
        """
        k = self._k
        position, count = k.index(index // width), ceil_div(self._counts[tensor], width)
        if not (window := self.windows.get(tensor)):
            return [(position, None if below(index // width, count) else k.last_index(count), None)]
        window.reach.update([index, index + width - 1])
        position -= k.push_constant(f"start{tensor}") / width
        last = (k.push_constant(f"length{tensor}") - 1) / width
        if window.pages == 1:
            return [(position, last, None)]
        size = k.target.binding_bytes // self._dtypes[tensor].itemsize // width
        return [
            (position - start, (last - start).call(Glsl.SMin, size - 1), (position - start).reinterpreted(U32) < size)
            for start in range(0, window.pages * size, size)
        ]

    def _element(self, tensor: int, page: int, unit: DType, count: int, position: Var) -> int:
        """Returns a pointer to `count` units.

        A buffer has a variable for each type that it is seen as, on one binding.
        """
        module, slot = self._module, Slot(tensor, Access.BUFFER, page)
        type_ = module.vector(unit, count)
        variable = self._variable(slot, Storage.StorageBuffer, module.block(type_, unit.itemsize * count))
        pointer = module.pointer(Storage.StorageBuffer, type_)
        return self._k.pure(Op.AccessChain, pointer, variable, module.word(0), position.id)

    def _texels(self, slot: Slot) -> int:
        self._module.capabilities.add(Capability.SampledBuffer)
        image = self._module.type(Op.TypeImage, self._module.scalar(F32), assembler.DIMENSION_BUFFER, 0, 0, 0, 1, 0)
        return self._k.pure(Op.Load, image, self._variable(slot, Storage.UniformConstant, image))

    def _variable(self, slot: Slot, storage: Storage, type_: int) -> int:
        module, k = self._module, self._k
        read_only = slot.tensor >= self._results and slot.access is Access.BUFFER and k.prefetched is None
        if (key := (slot, type_, read_only)) not in self._variables:
            variable = self._variables[key] = module.variable(storage, type_)
            if read_only and k.target.marks_read_only:
                module.decorate(variable, Decoration.NonWritable)
            elif k.prefetched is not None:
                module.decorate(variable, Decoration.Aliased)
            if slot not in self.slots:
                self.slots.append(slot)
            descriptors = [other for other in self.slots if other.access is not Access.ADDRESS]
            module.decorate(variable, Decoration.DescriptorSet, 0)
            module.decorate(variable, Decoration.Binding, SIZES_BINDING + 1 + descriptors.index(slot))
        return self._variables[key]
