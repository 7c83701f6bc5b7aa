"""Symbolic integers: the sizes of a program, and the indices of a kernel.

An expression is a polynomial in canonical form, so `==` compares form and says nothing of values. Arithmetic that
cancels every symbol gives a plain int. `<`, `>`, `int()`, `bool()` and `equal` answer from the values that the symbols
have in this trace, and record a guard that other values must pass to share its program.
"""

from __future__ import annotations

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary


class Atom:
    """A factor that arithmetic cannot take apart. Its name only orders it among others."""

    name: str
    symbols: frozenset[Symbol]
    nonnegative = True

    def __lt__(self, other: Atom) -> bool:
        return self.name < other.name

    @property
    def size(self) -> Expression:
        return Expression({(self,): 1})


class Symbol(Atom):
    """A free axis, with its `value` in this trace; or an index, which stays below its `extent`."""

    def __init__(self, name: str, *, value: int = 0, extent: Size | None = None) -> None:
        self.name, self.value, self.extent = name, value, extent
        self.symbols = frozenset([self])


class Division(Atom):
    """A floored quotient or its remainder. `_division` makes them, so that equal ones are identical."""

    def __init__(self, numerator: Size, divisor: Size, *, remainder: bool) -> None:
        self.numerator, self.divisor, self.remainder = numerator, divisor, remainder
        name = f"(({numerator}) {'%' if remainder else '//'} ({divisor}))"
        self.name = name if len(name) < 120 else f"#{hashlib.blake2s(name.encode()).hexdigest()[:24]}"
        self.symbols = symbols(numerator) | symbols(divisor)
        self.nonnegative = nonnegative(divisor) and (remainder or nonnegative(numerator))


_divisions: WeakValueDictionary[tuple[Size, Size, bool], Division] = WeakValueDictionary()
_interning = threading.Lock()


def _division(numerator: Size, divisor: Size, *, remainder: bool) -> Size:
    with _interning:
        key = numerator, divisor, remainder
        return _divisions.setdefault(key, Division(numerator, divisor, remainder=remainder)).size


Terms: TypeAlias = Mapping[tuple[Atom, ...], int]


class Expression:
    """A sum of products of atoms, each with an integer coefficient."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(coefficient)] * (coefficient != 1 or not atoms) + [atom.name for atom in atoms])
            for atoms, coefficient in sorted(self.terms.items())
        )

    @property
    def symbol(self) -> Symbol:
        """The symbol that this expression consists of."""
        (symbol,) = symbols(self)
        return symbol

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expression):
            return NotImplemented
        if other == 0:
            return self
        total = dict(self.terms)
        for atoms, coefficient in terms(other).items():
            total[atoms] = total.get(atoms, 0) + coefficient
        return polynomial(total)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expression):
            return NotImplemented
        if isinstance(other, int):
            return self if other == 1 else other and Expression({atoms: c * other for atoms, c in self.terms.items()})
        total: dict[tuple[Atom, ...], int] = {}
        for right, factor in terms(other).items():
            for left, coefficient in self.terms.items():
                atoms = tuple(sorted(left + right)) if right else left
                total[atoms] = total.get(atoms, 0) + coefficient * factor
        return polynomial(total)

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: int) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: int) -> Size:
        return divide(other, self)[1]

    def __ge__(self, other: Size) -> bool:
        return _at_least_zero(self - other)

    def __le__(self, other: Size) -> bool:
        return _at_least_zero(other - self)

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __int__(self) -> int:
        value = traced_value(self)
        equal(self, value)
        return value


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]


def terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Expression) else {(): size}


def polynomial(parts: Terms) -> Size:
    kept = {atoms: coefficient for atoms, coefficient in parts.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


@lru_cache(maxsize=4096)
def symbols(size: Size) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for atoms in terms(size) for atom in atoms))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def nonnegative(size: Size) -> bool:
    """Whether the form alone shows that `size` is never below zero."""
    return all(c >= 0 and all(atom.nonnegative for atom in atoms) for atoms, c in terms(size).items())


def multiple_of(size: Size, factor: int) -> bool:
    """Whether the form alone shows that `factor` divides `size`."""
    return all(coefficient % factor == 0 for coefficient in terms(size).values())


def below(size: Size, limit: Size) -> bool:
    """Whether the form alone shows that 0 <= size < limit."""
    return nonnegative(size) and nonnegative(limit - 1 - _highest(size))


@lru_cache(maxsize=4096)
def _highest(size: Size) -> Size:
    """An upper bound, free of indices, for a size that is `nonnegative`."""

    def bound(atom: Atom) -> Size:
        if all(symbol.extent is None for symbol in atom.symbols):
            return atom.size
        if isinstance(atom, Division):
            return atom.divisor - 1 if atom.remainder else _highest(atom.numerator) // atom.divisor
        assert isinstance(atom, Symbol) and atom.extent is not None
        return atom.extent - 1

    return sum(coefficient * product(map(bound, atoms)) for atoms, coefficient in terms(size).items())


@lru_cache(maxsize=4096)
def divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """The floored quotient and the remainder, with as little left inside a `Division` as can be shown."""
    if isinstance(numerator, int) and isinstance(divisor, int):
        return divmod(numerator, divisor) if divisor else (0, 0)
    if numerator == divisor:
        return 1, 0
    whole, rest = _multiples(numerator, divisor)
    if not nonnegative(rest):  # Kernels divide without sign, so a numerator must not be made negative.
        whole, rest = 0, numerator
    if rest == 0 or below(rest, divisor):
        return whole, rest

    # (4q + r) // 12 is q // 3 where r < 4. This keeps aligned indices visibly aligned.
    factor = math.gcd(*terms(divisor).values())
    for coefficient in sorted((abs(c) for atoms, c in terms(rest).items() if atoms), reverse=True):
        factor = math.gcd(factor, coefficient)
        coarse, fine = _multiples(rest, factor)
        if factor > 1 and below(fine, factor):
            quotient, remainder = divide(coarse, _multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine

    quotient = _division(rest, divisor, remainder=False)
    offset = terms(rest).get((), 0)
    match list(terms(rest - offset).items()):
        case [((Division(remainder=False) as inner,), 1)] if nonnegative(divisor):
            quotient = (inner.numerator + offset * inner.divisor) // (inner.divisor * divisor)
    return whole + quotient, _division(rest, divisor, remainder=True)


def _multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """(whole, rest), where size = whole * divisor + rest and `whole` takes the terms that divide exactly."""
    if len(terms(divisor)) > 1 or divisor == 0:
        return 0, size
    ((factors, scale),) = terms(divisor).items()
    whole = {}
    for atoms, coefficient in terms(size).items():
        left = list(atoms)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if len(left) == len(atoms) - len(factors) and (coefficient % scale == 0 or not atoms):
            whole[tuple(left)] = coefficient // scale
    quotient = polynomial(whole)
    return quotient, size - quotient * divisor


class Sizes:
    """Evaluates expressions for one choice of the symbols' values, each only once."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        self._values = values
        self._known: dict[Expression, int] = {}

    @property
    def symbols(self) -> Iterable[Symbol]:
        return self._values.keys()

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if (known := self._known.get(size)) is None:
            known = self._known[size] = sum(c * math.prod(map(self._atom, atoms)) for atoms, c in size.terms.items())
        return known

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self, shape))

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Division):
            divisor = self(atom.divisor)
            return divmod(self(atom.numerator), divisor)[atom.remainder] if divisor else 0
        assert isinstance(atom, Symbol)
        return self._values[atom]


def traced_value(size: Size) -> int:
    """The value in this trace, with no guard: for messages, and for choices that are right either way."""
    return size if isinstance(size, int) else Sizes({symbol: symbol.value for symbol in symbols(size)})(size)


@dataclass(frozen=True)
class Guard:
    """What a trace assumed: whether `size` is zero or, unless `exact`, whether it is at least zero."""

    size: Expression
    exact: bool
    answer: bool

    def passes(self, sizes: Sizes) -> bool:
        return (sizes(self.size) == 0 if self.exact else sizes(self.size) >= 0) == self.answer


_guards: ContextVar[list[Guard]] = ContextVar("guards")


@contextmanager
def recording_guards() -> Iterator[list[Guard]]:
    token = _guards.set([])
    try:
        yield _guards.get()
    finally:
        _guards.reset(token)


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in this trace. Guarded, unless their forms settle it."""
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    answer = traced_value(difference) == 0
    _guards.get().append(Guard(difference, True, answer))
    return answer


def _at_least_zero(size: Size) -> bool:
    if isinstance(size, int) or nonnegative(size) or nonnegative(-size - 1):
        return nonnegative(size)
    answer = traced_value(size) >= 0
    _guards.get().append(Guard(size, False, answer))
    return answer
