"""Builds the kernel for a step, and cuts its launch into pieces that the device accepts."""

import math
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.layout import Layout
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Size, Sizes
from lahar.graphs.steps import Step, is_literal
from lahar.graphs.target import Target
from lahar.graphs.values import Value, evaluate
from lahar.shaders import disk
from lahar.shaders.choice import Design, candidates
from lahar.shaders.elements import Job
from lahar.shaders.kernel import Access, Kernel
from lahar.shaders.reach import reach
from lahar.shaders.stored import stored
from lahar.shaders.tuning import winners


class Launch(NamedTuple):
    kernel: Kernel
    groups: int
    constants: tuple[int, ...]
    windows: dict[int, tuple[int, int]]
    """The first element and the number of elements to bind, for tensors that are bound in part."""


class Kernels:
    """The kernels of one program, each built when a plan first needs it. Steps of one form share them."""

    def __init__(self, layouts: Mapping[Value, Layout], target: Target) -> None:
        self._layouts, self._target = layouts, target
        self._winners = winners(target)
        self._names: dict[int, str] = {}
        self._forms: dict[Step, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._kernels: dict[Hashable, Kernel] = {}

    def form(self, step: Step) -> int:
        """Equal for steps that have the same launches."""
        if step not in self._forms:
            self._forms[step] = self._numbers.setdefault(_form(step, self._layouts), len(self._numbers))
        return self._forms[step]

    def case(self, step: Step, sizes: Sizes) -> str:
        """Equal, in any process, for steps of one form whose free sizes are within the same powers of two."""
        assert step.core
        return f"{self._name(step)} {[n.bit_length() for x in step.core.inputs for n in sizes.shape(x.shape)]}"

    def choose(self, step: Step, sizes: Sizes) -> Design:
        designs = candidates(step, self._target, sizes)
        winner = self._winners and len(designs) > 1 and self._winners.get(self.case(step, sizes))
        return next((design for design in designs if winner and str(design) == winner), designs[0])

    def launches(self, step: Step, sizes: Sizes, design: Design, pieces: int) -> list[Launch]:
        """At least `pieces` of them, if there are that many workgroups."""
        target, tensors = self._target, (step.result, *step.operands)
        counts = [sizes(self._layouts[value].count) for value in tensors]
        if not counts[0]:
            return []
        room = [target.binding_bytes // value.dtype.itemsize for value in tensors]
        kernel = self._kernel(step, design, {}, sizes)
        bound = {slot.tensor for slot in kernel.slots if slot.access is not Access.ADDRESS}
        pages = {tensor: 1 for tensor in sorted(bound) if counts[tensor] > room[tensor]}
        while True:
            kernel = self._kernel(step, design, pages, sizes)
            if target.loop_iterations and sizes(kernel.iterations) > target.loop_iterations:
                raise UnsupportedError(f"layer {step.result.layer!r} loops for longer than this driver allows")
            groups = sizes(kernel.groups)
            most = min(target.groups, math.ceil(groups / pieces))
            turn = sizes(kernel.serial) or groups
            try:
                return [
                    launch
                    for end in range(turn, groups + 1, turn)
                    for first in range(end - turn, end, most)
                    for launch in self._pieces(kernel, sizes, first, min(first + most, end), counts, room)
                ]
            except _TooWide as error:
                pages[error.tensor] = error.pages

    def _pieces(
        self, kernel: Kernel, sizes: Sizes, first: int, end: int, counts: list[int], room: list[int]
    ) -> Iterator[Launch]:
        """Halves a range of workgroups until what it touches of each tensor fits in that tensor's bindings."""
        known: dict[Size, int] = {kernel.first.size: first}
        windows = {}
        for tensor, window in kernel.windows.items():
            low, high = reach(window.reach, sizes, window.group, first, end, counts[tensor])
            length, step = window.pages * room[tensor], self._target.alignment
            start = max(min(low // step, -((length - counts[tensor]) // step)), 0) * step
            if high >= start + length:
                if end - first == 1:
                    raise _TooWide(tensor, math.ceil((high + 1 - low // step * step) / room[tensor]))
                middle = (first + end) // 2
                yield from self._pieces(kernel, sizes, first, middle, counts, room)
                yield from self._pieces(kernel, sizes, middle, end, counts, room)
                return
            windows[tensor] = start, min(length, counts[tensor] - start)
            known[window.start.size], known[window.length.size] = windows[tensor]
        constants = tuple(known[size] if size in known else sizes(size) for size in kernel.parameters)
        yield Launch(kernel, end - first, constants, windows)

    def _name(self, step: Step) -> str:
        if (form := self.form(step)) not in self._names:
            self._names[form] = disk.digest(repr(_form(step, self._layouts)).encode()).hex()
        return self._names[form]

    def _kernel(self, step: Step, design: Design, pages: dict[int, int], sizes: Sizes) -> Kernel:
        key = self.form(step), design, tuple(pages.items())
        if key not in self._kernels:
            build = partial(_build, Job(step, self._layouts, self._target, dict(pages)), design)
            if pages or isinstance(step.result.primitive, Recurrence):  # These hold things that have no lasting name.
                self._kernels[key] = build()
            else:
                name = repr((self._name(step), self._target, design.build.__name__, design.options))
                self._kernels[key] = stored(name, sizes.symbols, build)
        return self._kernels[key]


class _TooWide(Exception):
    """One workgroup reaches over more of a tensor than its bindings hold, as a gather from a large table does."""

    def __init__(self, tensor: int, pages: int) -> None:
        self.tensor, self.pages = tensor, pages


def _form(step: Step, layouts: Mapping[Value, Layout]) -> Hashable:
    """All that a kernel's results depend on."""
    numbers = {value: number for number, value in enumerate((*step.operands, *step.members))}

    def name(value: Value) -> Hashable:
        return evaluate(value).tobytes() if is_literal(value) else numbers[value]

    return (
        tuple((value.shape, value.dtype.str, layouts[value]) for value in (step.result, *step.operands)),
        tuple((x.primitive, x.shape, x.dtype.str, x.order, tuple(map(name, x.inputs))) for x in step.members),
        tuple(x.dtype.str for value in step.members for x in value.inputs),
    )


def _build(job: Job, design: Design) -> Kernel:
    elements = design.build(job, *design.options)
    k, tensors = elements.k, elements.tensors
    most = max(sum(slot.access is access for slot in tensors.slots) for access in (Access.BUFFER, Access.TEXELS))
    if most > job.target.bindings or len(k.parameters) > job.target.push_words:
        raise UnsupportedError(
            f"layer {job.step.result.layer!r} needs {most} bindings and {len(k.parameters)} push constants at once, "
            f"but the device has {job.target.bindings} and {job.target.push_words}. Try smaller inputs."
        )
    assert k.lanes <= job.target.lanes and k.shared_bytes <= job.target.shared_bytes, design
    return Kernel(
        name=str(design),
        spirv=k.module.assemble(k.lanes),
        slots=tuple(tensors.slots),
        parameters=tuple(k.parameters),
        groups=k.groups,
        serial=k.serial,
        first=k.first,
        lanes=k.lanes,
        subgroup=k.subgroup,
        shared_bytes=k.shared_bytes,
        iterations=k.iterations,
        windows=tensors.windows,
    )
