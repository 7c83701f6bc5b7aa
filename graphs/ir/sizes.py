"""Symbolic integers, for the dynamic shapes of a program and the index arithmetic of a kernel.

An expression is a polynomial in canonical form, so `==` compares form and not values. Arithmetic that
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
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

LARGEST_SIZE = (1 << 31) - 1
"""The most that a symbol can stand for, since kernels index with signed 32-bit integers."""

CACHED_RESULTS = 256
"""How many results each cached function keeps. The number is small, since a result keeps its symbols alive."""


class Atom:
    """A variable of a polynomial: a `Symbol` or a `Division`. Its name is the key that factors are sorted by."""

    name: str
    value: int
    """The atom's value in this trace."""
    symbols: frozenset[Symbol]
    nonnegative = True

    def __lt__(self, other: Atom) -> bool:
        return self.name < other.name

    @property
    def size(self) -> Expression:
        """This atom as an expression, ready for arithmetic."""
        return Expression({(self,): 1})


class Symbol(Atom):
    """An unknown integer: either a free axis, with its `value` in this trace, or a kernel's index below `extent`."""

    def __init__(self, name: str, *, value: int = 0, extent: Size | None = None) -> None:
        self.name, self.value, self.extent = name, value, extent
        self.symbols = frozenset([self])


class Placeholder(Symbol):
    """A free axis that is traced without feeds. Its value is made up, so messages show its name."""


class Division(Atom):
    """A floor division or remainder that does not simplify. `division` interns them, so equal ones are identical."""

    def __init__(self, numerator: Size, divisor: Size, *, remainder: bool) -> None:
        self.numerator, self.divisor, self.remainder = numerator, divisor, remainder
        name = f"(({numerator}) {'%' if remainder else '//'} ({divisor}))"
        self.name = name if len(name) < 120 else f"#{hashlib.blake2s(name.encode()).hexdigest()[:24]}"
        self.symbols = symbols(numerator) | symbols(divisor)
        self.nonnegative = nonnegative(divisor) and (remainder or nonnegative(numerator))

    @cached_property
    def value(self) -> int:  # type: ignore[override]
        divisor = traced_value(self.divisor)
        return divmod(traced_value(self.numerator), divisor)[self.remainder] if divisor else 0


_divisions: WeakValueDictionary[tuple[Size, Size, bool], Division] = WeakValueDictionary()
_interning = threading.Lock()


def division(numerator: Size, divisor: Size, *, remainder: bool) -> Division:
    with _interning:
        key = numerator, divisor, remainder
        return _divisions.get(key) or _divisions.setdefault(key, Division(numerator, divisor, remainder=remainder))


Terms: TypeAlias = Mapping[tuple[Atom, ...], int]
"""Maps each term's sorted factors to its coefficient. 3*n*m + 2 is {(m, n): 3, (): 2}."""


class Expression:
    """A sum of products of atoms, each with an integer coefficient."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = 0

    def __hash__(self) -> int:
        if not self._hash:  # Most expressions are partial results, which nothing looks up.
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not isinstance(other, Expression) or self.terms != other.terms

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(coefficient)] * (coefficient != 1 or not atoms) + [atom.name for atom in atoms])
            for atoms, coefficient in sorted(self.terms.items())
        )

    @property
    def symbol(self) -> Symbol:
        """The one symbol in this expression. It must have exactly one."""
        (symbol,) = symbols(self)
        return symbol

    def __add__(self, other: Size) -> Size:
        return self._plus(other, 1)

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1)

    def _plus(self, other: Size, sign: int) -> Size:
        if not isinstance(other, (int, Expression)):
            return NotImplemented
        if isinstance(other, int) and not other:
            return self
        total = {**self.terms}
        for atoms, coefficient in terms(other).items():
            total[atoms] = total.get(atoms, 0) + sign * coefficient
            if not total[atoms]:
                del total[atoms]
        return Expression(total) if any(total) else total.get((), 0)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Expression({atoms: c * other for atoms, c in self.terms.items()})
        if not isinstance(other, Expression):
            return NotImplemented
        total: dict[tuple[Atom, ...], int] = {}
        for right, factor in other.terms.items():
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
    """Makes a size from its terms, in canonical form: zero terms are dropped, and a constant is a plain int."""
    kept = {atoms: coefficient for atoms, coefficient in parts.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


@lru_cache(maxsize=CACHED_RESULTS)
def symbols(size: Size) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for atoms in terms(size) for atom in atoms))


def product(sizes: Iterable[Size]) -> Size:
    """Multiplies sizes. The plain numbers are multiplied first, so that fewer expressions are made."""
    number = 1
    symbolic: Size | None = None
    for size in sizes:
        if isinstance(size, Expression):
            symbolic = size if symbolic is None else symbolic * size
        else:
            number *= size
    return number if symbolic is None else symbolic * number


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(size: Size, limit: int) -> Size:
    """Returns the lesser of a size and a positive number, without the guard that `min` would record.

    It is written with divisions, which everything that evaluates or bounds a size understands. The last remainder
    changes no value, but makes the result one atom that is visibly from 0 to `limit`.
    """
    is_less = 1 // (size // limit + 1)
    return (limit + (size - limit) * is_less) % (limit + 1)


def minimum_operands(atom: Atom) -> tuple[Size, int] | None:
    """Returns the size and the limit that `minimum` made this atom from, or None for any other atom."""
    if isinstance(atom, Division) and isinstance(atom.divisor, int) and (limit := atom.divisor - 1) > 0:
        for is_less in {factor for factors in terms(atom.numerator) for factor in factors}:
            size = _split_multiples(atom.numerator, is_less.size)[0] + limit
            if isinstance(size, Expression) and minimum(size, limit) == atom.size:
                return size, limit
    return None


def nonnegative(size: Size) -> bool:
    """Whether the form alone shows that `size` is never below zero."""
    return all(c >= 0 and all(atom.nonnegative for atom in atoms) for atoms, c in terms(size).items())


def multiple_of(size: Size, factor: int) -> bool:
    """Whether the form alone shows that `factor` divides `size`."""
    return all(coefficient % factor == 0 for coefficient in terms(size).values())


@lru_cache(maxsize=CACHED_RESULTS)
def below(size: Size, limit: Size) -> bool:
    """Whether the form alone shows that 0 <= size < limit."""
    return nonnegative(size) and nonnegative(limit - 1 - _upper_bound(size))


@lru_cache(maxsize=CACHED_RESULTS)
def _upper_bound(size: Size) -> Size:
    """Bounds a `nonnegative` size from above, by putting each kernel index at its highest value."""

    def bound(atom: Atom) -> Size:
        if all(symbol.extent is None for symbol in atom.symbols):
            return atom.size
        if isinstance(atom, Division):
            return atom.divisor - 1 if atom.remainder else _upper_bound(atom.numerator) // atom.divisor
        assert isinstance(atom, Symbol) and atom.extent is not None
        return atom.extent - 1

    return sum(coefficient * product(map(bound, atoms)) for atoms, coefficient in terms(size).items())


@lru_cache(maxsize=CACHED_RESULTS)
def divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """Symbolic divmod. It simplifies as far as the form allows, and leaves the rest in a `Division`.

    Dividing an int by zero gives (0, 0), since an empty axis may be a divisor.
    """
    if isinstance(numerator, int) and isinstance(divisor, int):
        return divmod(numerator, divisor) if divisor else (0, 0)
    if numerator == divisor:
        return 1, 0
    if len(terms(divisor)) > 1 and (exact := _exact_quotient(numerator, divisor)) is not None:
        return exact, 0
    whole, rest = _split_multiples(numerator, divisor)
    if not nonnegative(rest):  # Kernels divide without sign, so a numerator must not be made negative.
        whole, rest = 0, numerator
    if rest == 0 or below(rest, divisor):
        return whole, rest

    # (4q + r) // 12 is q // 3 where r < 4. This keeps aligned indices visibly aligned.
    factor = math.gcd(*terms(divisor).values())
    for coefficient in sorted((abs(c) for atoms, c in terms(rest).items() if atoms), reverse=True):
        factor = math.gcd(factor, coefficient)
        coarse, fine = _split_multiples(rest, factor)
        if factor > 1 and below(fine, factor):
            quotient, remainder = divide(coarse, _split_multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine

    # (x // a + c) // b is (x + c * a) // (a * b), which saves a division.
    quotient = division(rest, divisor, remainder=False).size
    offset = terms(rest).get((), 0)
    match list(terms(rest - offset).items()):
        case [((Division(remainder=False) as inner,), 1)] if nonnegative(divisor):
            quotient = (inner.numerator + offset * inner.divisor) // (inner.divisor * divisor)
    return whole + quotient, division(rest, divisor, remainder=True).size


def _exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Divides polynomials by long division, as in (4*n + 4*m) / (n + m). Returns None if something is left over."""

    def leading_term(x: Size) -> Size:
        return polynomial(dict([max(terms(x).items(), key=lambda term: (len(term[0]), term[0]))]))

    quotient: Size = 0
    while size != 0:
        part, rest = _split_multiples(leading_term(size), leading_term(divisor))
        if rest != 0:
            return None
        quotient, size = quotient + part, size - part * divisor
    return quotient


def _split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Returns (whole, rest), where size = whole * divisor + rest and `whole` takes the terms that divide exactly."""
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
        self.values = values
        self._known: dict[Expression, int] = {}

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
        return self.values[atom]


NO_SIZES = Sizes({})
"""Evaluates the shapes of values that have no free sizes, such as weights."""


def traced_value(size: Size) -> int:
    """Evaluates a size in this trace without recording a guard, for choices that are right either way."""
    if isinstance(size, int):
        return size
    total = 0
    for atoms, term in size.terms.items():
        for atom in atoms:
            term *= atom.value
        total += term
    return total


def shown(size: Size) -> Size:
    """Returns a size for a message: its value in this trace, unless that is made up."""
    return size if any(isinstance(symbol, Placeholder) for symbol in symbols(size)) else traced_value(size)


class Guard(NamedTuple):
    """An assumption that a trace made about sizes. Other shapes may reuse its program only if they pass every guard.

    The question was `size == 0` if `exact`, and otherwise `size >= 0`. `answer` is what the trace found.
    """

    size: Expression
    exact: bool
    answer: bool

    def passes(self, sizes: Sizes) -> bool:
        return (sizes(self.size) == 0 if self.exact else sizes(self.size) >= 0) == self.answer


_guards: ContextVar[list[Guard]] = ContextVar("guards")


@contextmanager
def recording_guards() -> Iterator[list[Guard]]:
    """Gives a list that collects the guard of every comparison made inside the block."""
    token = _guards.set([])
    try:
        yield _guards.get()
    finally:
        _guards.reset(token)


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in this trace. Records a guard, unless their forms settle the question."""
    if a == b:
        return True
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    answer = traced_value(difference) == 0
    _guards.get().append(Guard(difference, True, answer))
    return answer


def never_equal(*sizes: Size) -> bool:
    """Whether two of the sizes are different numbers.

    Ask this before `equal`, since an error that follows a guard is taken to hold only for some feeds.
    """
    return len({size for size in sizes if isinstance(size, int)}) > 1


def _at_least_zero(size: Size) -> bool:
    if isinstance(size, int) or nonnegative(size) or nonnegative(-size - 1):
        return nonnegative(size)
    answer = traced_value(size) >= 0
    _guards.get().append(Guard(size, False, answer))
    return answer


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Returns the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_symbol(size: Size) -> bool:
    """Whether a size is a single free axis, and so lies from 0 to `LARGEST_SIZE`."""
    return any(size == symbol.size for symbol in symbols(size))
