"""Which elements a range of workgroups can touch, by interval arithmetic on the kernel's own indices."""

from collections.abc import Iterable
from functools import cache

from lahar.graphs.sizes import Atom, Division, Size, Sizes, Symbol, terms
from lahar.shaders.language import Alias


def reach(indices: Iterable[Size], sizes: Sizes, group: Symbol, first: int, end: int, count: int) -> tuple[int, int]:
    """The lowest and the highest of `indices` that lie in a tensor of `count`, over workgroups first..end."""

    @cache
    def of_atom(atom: Atom) -> tuple[int, int]:
        if atom == group:
            return first, end - 1
        if isinstance(atom, Division):
            (low, high), divisor = of(atom.numerator), sizes(atom.divisor) or 1
            if not atom.remainder:
                return low // divisor, high // divisor
            return (low % divisor, high % divisor) if low // divisor == high // divisor else (0, divisor - 1)
        assert isinstance(atom, Symbol)
        if atom.extent is None:
            return sizes(atom.size), sizes(atom.size)
        last = sizes(atom.extent) - 1
        low, high = of(atom.index) if isinstance(atom, Alias) else (0, last)
        return min(max(low, 0), last), min(high, last)

    def of(index: Size) -> tuple[int, int]:
        lowest = highest = 0
        for atoms, coefficient in terms(index).items():
            ends = [coefficient]
            for atom in atoms:
                ends = [value * bound for value in ends for bound in of_atom(atom)]
            lowest, highest = lowest + min(ends), highest + max(ends)
        return lowest, highest

    spans = [(low, high) for low, high in map(of, indices) if high >= 0 and low < count] or [(0, 0)]
    return max(min(low for low, _ in spans), 0), min(max(high for _, high in spans), count - 1)
