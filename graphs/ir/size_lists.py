"""A symbolic size as nested tuples of text, which msgpack and a layer's attributes can hold."""

from collections.abc import Mapping
from typing import Any

from lahar.graphs.ir.sizes import Atom, Division, Size, divide, product, terms


def to_lists(size: Size) -> tuple[Any, ...]:
    """Returns a tuple of terms, each a coefficient and its factors. Coefficients are text, as they may pass 64 bits."""

    def atom(x: Atom) -> Any:
        return (to_lists(x.numerator), to_lists(x.divisor), x.remainder) if isinstance(x, Division) else x.name

    return tuple((str(coefficient), *map(atom, atoms)) for atoms, coefficient in terms(size).items())


def from_lists(parts: Any, named: Mapping[str, Size]) -> Size:
    """Rebuilds a size from what `to_lists` gave, with each symbol replaced by its entry in `named`."""

    def atom(x: Any) -> Size:
        return named[x] if isinstance(x, str) else divide(from_lists(x[0], named), from_lists(x[1], named))[x[2]]

    return sum(int(coefficient) * product(map(atom, atoms)) for coefficient, *atoms in parts)
