"""Kernels on disk, since building a model's takes a second and reading them a few milliseconds."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgpack

from lahar.graphs import sizes
from lahar.graphs.sizes import Atom, Division, Size, Symbol, divide, product, terms
from lahar.shaders import disk
from lahar.shaders.kernel import Access, Kernel, Slot

_SOURCES = [*Path(__file__).parent.glob("*.py"), *Path(sizes.__file__).parent.rglob("*.py")]
GENERATOR = disk.digest(*(path.read_bytes() for path in sorted(_SOURCES))).hex()
"""Differs wherever the code that builds kernels does. It is read on import, since an upgrade may replace the files."""


def stored(key: str, symbols: Iterable[Symbol], build: Callable[[], Kernel]) -> Kernel:
    """The kernel that `build` gives, which has no windows. `symbols` are those that its sizes may be in."""
    key += GENERATOR
    if data := disk.read("kernels", key):
        return _unpacked(msgpack.unpackb(data), symbols)
    kernel = build()
    disk.keep("kernels", key, msgpack.packb(_packed(kernel)))
    return kernel


def _packed(kernel: Kernel) -> list[Any]:
    def atom(x: Atom) -> Any:
        return [size(x.numerator), size(x.divisor), x.remainder] if isinstance(x, Division) else x.name

    def size(x: Size) -> list[Any]:
        return [[str(coefficient), *map(atom, atoms)] for atoms, coefficient in terms(x).items()]

    slots = [(tensor, access.name, page, word) for tensor, access, page, word in kernel.slots]
    launch = [size(x) for x in (kernel.groups, kernel.iterations, kernel.serial, *kernel.parameters)]
    return [kernel.name, kernel.spirv, slots, launch, kernel.lanes, kernel.subgroup, kernel.shared_bytes]


def _unpacked(fields: list[Any], symbols: Iterable[Symbol]) -> Kernel:
    named = {symbol.name: symbol for symbol in (*symbols, Symbol("first"))}

    def atom(x: Any) -> Size:
        return named[x].size if isinstance(x, str) else divide(size(x[0]), size(x[1]))[x[2]]

    def size(parts: list[Any]) -> Size:
        return sum(int(coefficient) * product(map(atom, atoms)) for coefficient, *atoms in parts)

    name, spirv, slots, launch, lanes, subgroup, shared_bytes = fields
    groups, iterations, serial, *parameters = map(size, launch)
    return Kernel(
        name=name,
        spirv=spirv,
        slots=tuple(Slot(tensor, Access[access], page, word) for tensor, access, page, word in slots),
        parameters=tuple(parameters),
        groups=groups,
        serial=serial,
        first=named["first"],
        iterations=iterations,
        lanes=lanes,
        subgroup=subgroup,
        shared_bytes=shared_bytes,
    )
