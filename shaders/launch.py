"""Builds the kernel for a step, and cuts its launch into pieces that the device accepts."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial

from lahar.graphs.cache import disk
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.dtypes import tag
from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.sizes import Sizes, Symbol
from lahar.graphs.ir.steps import Step, is_literal
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, evaluate
from lahar.shaders.cache import cached_kernel
from lahar.shaders.codegen.elements import KernelSpec
from lahar.shaders.generalize import generalize
from lahar.shaders.kernel import Access, Kernel, Launch, NeedsExactSizes
from lahar.shaders.kernels.base import KernelConfig
from lahar.shaders.reach import reach
from lahar.shaders.selection import candidates
from lahar.shaders.tuning import winners

on_built: ContextVar[Callable[[Kernel], None]] = ContextVar("on_built", default=lambda kernel: None)
"""Called with each kernel that had to be built, and that the driver has therefore probably never compiled."""


class Kernels:
    """The kernels of one program, each built when a plan first needs it.

    Steps with the same signature share their kernels. A kernel is built once for each config and each set of pages, and
    comes from the disk cache if it binds whole tensors and all its primitives have a stable `repr`.
    """

    def __init__(self, layouts: Mapping[Value, Layout], target: Target) -> None:
        self._layouts, self._target = layouts, target
        self._winners = winners(target)
        self._digests: dict[int, str] = {}
        self._signatures: dict[Step, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._kernels: dict[Hashable, Kernel] = {}
        """By signature, config and pages."""
        self._shared: dict[tuple[str, KernelConfig], Kernel] = {}
        """What the disk cache has or is given, by digest and config. A generalised kernel serves several signatures."""
        self._spills_unknown: dict[Kernel, tuple[int, KernelConfig]] = {}
        self._spills: dict[tuple[int, KernelConfig], int] = {}

    def signature(self, step: Step) -> int:
        """Returns a number that is equal for steps that have the same launches."""
        if step not in self._signatures:
            self._signatures[step] = self._numbers.setdefault(_signature(step, self._layouts), len(self._numbers))
        return self._signatures[step]

    def tuning_key(self, step: Step, sizes: Sizes) -> str:
        """Returns a key, in any process, for the step's signature and the powers of two that its sizes round up to."""
        inputs = (step.result if step.core is None else step.core).inputs
        return f"{self._signature_digest(step)} {[(n - 1).bit_length() for x in inputs for n in sizes.shape(x.shape)]}"

    def choose(self, step: Step, sizes: Sizes) -> KernelConfig:
        """Returns the tuned winner, or else the cheapest candidate among those that spill least, as far as is known."""
        configs, signature = candidates(step, self._target, sizes), self.signature(step)
        winner = self._winners and len(configs) > 1 and self._winners.get(self.tuning_key(step, sizes))
        return min(configs, key=lambda x: (not winner or str(x) != winner, self._spills.get((signature, x), 0)))

    def learn_spills(self, spills: Callable[[Sequence[Kernel]], Mapping[Kernel, int]]) -> bool:
        """Asks the driver how much the newly built kernels spill. Returns whether `choose` may now answer otherwise."""
        untried, self._spills_unknown = self._spills_unknown, {}
        found = {untried[kernel]: count for kernel, count in spills(list(untried)).items() if count}
        self._spills |= found
        return bool(found)

    def launches(self, step: Step, bucket: Bucket, config: KernelConfig, pieces: int) -> list[Launch]:
        """Returns the dispatches that make up a step. There are at least `pieces`, if it has that many workgroups."""
        target, tensors = self._target, step.tensors
        counts = [bucket(self._layouts[value].count) for value in tensors]
        if not counts[0]:
            return []
        room = [target.binding_bytes // value.dtype.itemsize for value in tensors]

        # A tensor that is too large for its binding starts with one page, and gets more if a workgroup needs them.
        kernel = self._kernel(step, config, {}, bucket)
        bound = {slot.tensor for slot in kernel.slots if slot.access is not Access.ADDRESS}
        pages = {tensor: 1 for tensor in sorted(bound) if counts[tensor] > room[tensor]}
        while True:
            kernel = self._kernel(step, config, pages, bucket)
            if any(
                bucket.simplified(self._layouts[tensors[tensor]].count) != counts[tensor] for tensor in kernel.windows
            ):
                raise NeedsExactSizes
            if target.loop_iterations and bucket(kernel.iterations) > target.loop_iterations:
                raise UnsupportedError(f"layer {step.result.layer!r} loops for longer than this driver allows")
            groups, waves = range(bucket(kernel.groups)), bucket(kernel.waves)
            most = max(min(target.groups, math.ceil(len(groups) * waves / max(pieces, 1))), 1)
            try:
                return [
                    launch
                    for wave in range(waves)
                    for first in groups[::most]
                    for launch in self._launches_that_fit(
                        kernel, bucket, wave, groups[first : first + most], counts, room
                    )
                ]
            except _NeedsMorePages as error:
                pages[error.tensor] = error.pages

    def _launches_that_fit(
        self, kernel: Kernel, bucket: Bucket, wave: int, groups: range, counts: list[int], room: list[int]
    ) -> Iterator[Launch]:
        """Halves a range of workgroups until what it touches of each tensor fits in that tensor's bindings."""
        pushed, windows = {"first": groups.start, "wave": wave}, {}
        for tensor, window in kernel.windows.items():
            low, high = reach(window, bucket, wave, groups, counts[tensor])
            length, step = window.pages * room[tensor], self._target.alignment
            start = max(min(low // step, -((length - counts[tensor]) // step)), 0) * step
            if high >= start + length:
                if len(groups) == 1:
                    raise _NeedsMorePages(tensor, math.ceil((high + 1 - low // step * step) / room[tensor]))
                for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
                    yield from self._launches_that_fit(kernel, bucket, wave, half, counts, room)
                return
            windows[tensor] = start, min(length, counts[tensor] - start)
            pushed[f"start{tensor}"], pushed[f"length{tensor}"] = windows[tensor]
        limits = kernel.groups - groups.start, (kernel.waves - wave) * len(groups)
        yield Launch(
            kernel=kernel,
            groups=len(groups),
            constants=tuple(pushed.get(name, 0) for name in kernel.parameters),  # The recorder fills in addresses.
            sizes=tuple(map(bucket.simplified, kernel.sizes)),
            limits=tuple(limit for limit in limits if bucket.bounds(limit)[0] < len(groups)),
            windows=windows,
        )

    def _signature_digest(self, step: Step) -> str:
        if (signature := self.signature(step)) not in self._digests:
            self._digests[signature] = _signature_digest(step, self._layouts)
        return self._digests[signature]

    def _kernel(self, step: Step, config: KernelConfig, pages: dict[int, int], sizes: Sizes) -> Kernel:
        key = self.signature(step), config, tuple(pages.items())
        if key not in self._kernels:
            spec = KernelSpec(step, self._layouts, self._target, dict(pages))
            if pages or not all(x.primitive.has_stable_repr for x in step.members):  # Neither can be written to disk.
                self._kernels[key] = _build(spec, config)
            elif general := (granule := config.granule(spec)) and generalize(spec, granule):
                spec = general.spec
                kernel = self._cached(_signature_digest(spec.step, spec.layouts), spec, config, general.actual_sizes)
                self._kernels[key] = general.specialize(kernel)
            else:
                self._kernels[key] = self._cached(self._signature_digest(step), spec, config, sizes.values)
            self._spills_unknown[self._kernels[key]] = key[:2]
        return self._kernels[key]

    def _cached(self, name: str, spec: KernelSpec, config: KernelConfig, symbols: Iterable[Symbol]) -> Kernel:
        if (name, config) not in self._shared:
            key = repr((name, self._target, config))
            self._shared[name, config] = cached_kernel(key, symbols, partial(_build, spec, config))
        return self._shared[name, config]


class _NeedsMorePages(Exception):
    """One workgroup reaches over more of a tensor than its bindings hold, as a gather from a large table does."""

    def __init__(self, tensor: int, pages: int) -> None:
        self.tensor, self.pages = tensor, pages


def _signature_digest(step: Step, layouts: Mapping[Value, Layout]) -> str:
    """Returns a step's signature as text that is the same in every process."""
    return disk.digest(repr(_signature(step, layouts)).encode()).hex()


def _signature(step: Step, layouts: Mapping[Value, Layout]) -> Hashable:
    """Returns all that a step's kernel depends on, other than the target and the config."""
    numbers = {value: number for number, value in enumerate((*step.operands, *step.members))}

    def name(value: Value) -> Hashable:
        return evaluate(value).tobytes() if is_literal(value) else numbers[value]

    return (
        tuple((value.shape, tag(value.dtype), layouts[value]) for value in step.tensors),
        tuple((x.primitive, x.shape, tag(x.dtype), x.order, tuple(map(name, x.inputs))) for x in step.members),
        tuple(tag(x.dtype) for value in step.members for x in value.inputs),
    )


def _build(spec: KernelSpec, config: KernelConfig) -> Kernel:
    elements = config.build(spec)
    k, tensors = elements.k, elements.tensors
    most = max(sum(slot.access is access for slot in tensors.slots) for access in (Access.BUFFER, Access.TEXELS))
    if most > spec.target.bindings or len(k.parameters) > spec.target.push_words:
        raise UnsupportedError(
            f"layer {spec.step.result.layer!r} needs {most} bindings and {len(k.parameters)} push constants at once, "
            f"but the device has {spec.target.bindings} and {spec.target.push_words}. Try smaller inputs."
        )
    assert k.lanes <= spec.target.lanes and k.shared_bytes <= spec.target.shared_bytes, config
    kernel = Kernel(
        name=str(config),
        spirv=k.finish(),
        slots=tuple(tensors.slots),
        parameters=tuple(k.parameters),
        groups=k.groups,
        sizes=tuple(k.sizes),
        waves=k.waves,
        lanes=k.lanes,
        subgroup=k.subgroup,
        shared_bytes=k.shared_bytes,
        iterations=k.iterations,
        windows=tensors.windows,
    )
    on_built.get()(kernel)
    return kernel
