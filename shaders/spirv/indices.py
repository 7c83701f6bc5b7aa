"""The form of a symbolic index: the kinds of symbol in it, and the terms that a kernel adds up to get its value."""

from collections import defaultdict
from collections.abc import Mapping, Set
from itertools import filterfalse
from typing import TypeAlias

from lahar.graphs.ir.sizes import Atom, Size, Symbol, nonnegative, polynomial, product, symbols, terms

Atoms: TypeAlias = tuple[Atom, ...]
"""The factors of a term, without its coefficient."""


class Alias(Symbol):
    """A symbol that equals `index` as long as that is below its extent."""

    def __init__(self, name: str, index: Size, extent: Size) -> None:
        super().__init__(name, extent=extent)
        self.index = index


class Positive(Symbol):
    """A size that is never zero, so that a loop over it needs no test before its first iteration."""


def is_size(atom: Atom) -> bool:
    """Whether an atom follows from the free sizes alone, so that the host knows its value."""
    return all(symbol.extent is None for symbol in atom.symbols)


def is_positive(size: Size) -> bool:
    """Whether the form alone shows that a size is above zero."""
    certain = (all(isinstance(atom, Positive) for atom in atoms) for atoms in terms(size))
    return size != 0 and nonnegative(size) and any(certain)


def split_long_sums(index: Size) -> tuple[dict[Atoms, Size], Size]:
    """Takes out the long sums of sizes, such as an offset into a concatenation, which the host is to work out.

    Returns each such sum under the indices that multiply it, and what is left of the index.
    """
    by_indices: defaultdict[Atoms, dict[Atoms, int]] = defaultdict(dict)
    for atoms, coefficient in terms(index).items():
        by_indices[tuple(filterfalse(is_size, atoms))][tuple(filter(is_size, atoms))] = coefficient
    long_sums = {}
    for atoms, own in by_indices.items():
        if len(own) > 2 and len(symbols(factor := polynomial(own))) > 2:
            long_sums[atoms] = factor
            index -= factor * product(atom.size for atom in atoms)
    return long_sums, index


def slowest_first(index: Size, depths: Mapping[Atom, int], varying: Set[Atom]) -> list[tuple[Atoms, int]]:
    """Returns an index's terms, slowest-changing first, so that neighbours and iterations share their partial sums.

    `depths` says how deep in the kernel's scopes each symbol is bound, and `varying` which ones differ among lanes.
    """

    def pace(term: tuple[Atoms, int]) -> tuple[bool, int, Atoms]:
        inside = [symbol for atom in term[0] for symbol in atom.symbols]
        return not varying.isdisjoint(inside), max(depths.get(symbol, 0) for symbol in inside), term[0]

    return sorted(terms(index).items(), key=pace) if index != 0 else []
