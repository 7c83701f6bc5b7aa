"""The kernel cache: SPIR-V on disk, since building a model's kernels takes far longer than reading them."""

from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from lahar.graphs.cache import versioned
from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.ir.size_lists import from_lists, to_lists
from lahar.graphs.ir.sizes import Symbol
from lahar.shaders.kernel import Access, Kernel, Slot


def cached_kernel(key: str, symbols: Iterable[Symbol], build: Callable[[], Kernel]) -> Kernel:
    """Reads the kernel from the cache, or builds and stores it. It must bind whole tensors: windows are not stored.

    `symbols` are the free sizes that its launch may depend on. They are stored by name, and matched up on reading.
    """
    if kernel := versioned.load("kernels", key, lambda data: _deserialize(unpack(data), symbols)):
        return kernel
    kernel = build()
    versioned.keep("kernels", key, msgpack.packb(_serialize(kernel)))
    return kernel


def _serialize(kernel: Kernel) -> list[Any]:
    slots = [(tensor, access.name, page, word) for tensor, access, page, word in kernel.slots]
    launch = [to_lists(x) for x in (kernel.groups, kernel.iterations, kernel.waves, *kernel.sizes)]
    return [
        kernel.name,
        kernel.spirv,
        slots,
        kernel.parameters,
        launch,
        kernel.lanes,
        kernel.subgroup,
        kernel.shared_bytes,
    ]


def _deserialize(fields: tuple[Any, ...], symbols: Iterable[Symbol]) -> Kernel:
    named = {symbol.name: symbol.size for symbol in symbols}
    name, spirv, slots, parameters, launch, lanes, subgroup, shared_bytes = fields
    groups, iterations, waves, *sizes = (from_lists(x, named) for x in launch)
    return Kernel(
        name=name,
        spirv=spirv,
        slots=tuple(Slot(tensor, Access[access], page, word) for tensor, access, page, word in slots),
        parameters=parameters,
        groups=groups,
        sizes=tuple(sizes),
        waves=waves,
        iterations=iterations,
        lanes=lanes,
        subgroup=subgroup,
        shared_bytes=shared_bytes,
    )
