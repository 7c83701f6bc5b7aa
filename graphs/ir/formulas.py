"""Compiles size expressions into a Python function, for the arithmetic that every run repeats.

For the sizes `n * m` and `(n * m + 63) // 64` the function's body is:

    v0 = values[g0]
    v1 = values[g1]
    v2 = v0 * v1
    v3 = v0 * v1 + 63
    v4 = v3 // 64

Only numbers and names that are made up here go into the source. All else, such as an input's name, is a global.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from lahar.graphs.ir.sizes import LARGEST_SIZE, Atom, Division, Guard, Shape, Size, Sizes, Symbol

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


class Formula:
    """A function under construction. It reads the symbols' values from the mapping named `values`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._globals: dict[str, object] = {}
        self._variables: dict[Atom | str, str] = {}

    def add(self, line: str) -> None:
        self._lines.append(line)

    def constant(self, thing: object) -> str:
        """Returns a name by which the generated source can refer to any object."""
        self._globals[name := f"g{len(self._globals)}"] = thing
        return name

    def variable(self, source: str, atom: Atom | None = None) -> str:
        """Returns a variable that holds the result of some source, computed once.

        The variable then stands for `atom`.
        """
        if (key := atom or source) not in self._variables:
            self._variables[key] = f"v{len(self._variables)}"
            self.add(f"{self._variables[key]} = {source}")
        return self._variables[key]

    def size(self, size: Size) -> str:
        """Returns the source for a size, which is a number or a variable."""
        if isinstance(size, int):
            return f"{size:d}"
        terms = [
            " * ".join([*map(self._atom, atoms), *[f"{coefficient:d}"] * (coefficient != 1 or not atoms)])
            for atoms, coefficient in size.terms.items()
        ]
        source = " + ".join(terms) if len(terms) < 16 else f"sum({listed(terms)})"  # Python's parser recurses on +.
        return source if source.isidentifier() else self.variable(source)

    def function(self, parameters: str) -> Callable[..., Any]:
        namespace: dict[str, Any] = dict(self._globals)
        exec("\n    ".join([f"def formula({parameters}):", *self._lines]), namespace)
        function: Callable[..., Any] = namespace.pop("formula")
        return function

    def _atom(self, atom: Atom) -> str:
        if atom in self._variables:
            return self._variables[atom]
        if not isinstance(atom, Division):
            return self.variable(f"values[{self.constant(atom)}]", atom)
        divisor = self.size(atom.divisor)
        source = f"{self.size(atom.numerator)} {'%' if atom.remainder else '//'} {divisor}"
        return self.variable(f"{source} if {divisor} else 0", atom)


def listed(sources: Iterable[str]) -> str:
    """Returns the source of a tuple with these elements."""
    return f"({''.join(f'{source}, ' for source in sources)})"


def compile_shapes(shapes: Iterable[Shape]) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
    """Returns a function from the symbols' values to these shapes."""
    formula = Formula()
    formula.add(f"return {listed(listed(map(formula.size, shape)) for shape in shapes)}")
    return formula.function("values")


def compile_guards(inputs: Mapping[str, Shape], guards: Iterable[Guard]) -> Callable[[Shapes], Sizes | None]:
    """Returns a function from the feeds' shapes to the symbols' values, or to None if a shape or a guard fails.

    Each axis of `inputs` is a number or one symbol.
    """
    formula, found = Formula(), dict[Symbol, str]()
    for name, shape in inputs.items():
        formula.add(f"shape = shapes[{formula.constant(name)}]")
        formula.add(f"if len(shape) != {len(shape)}: return None")
        for axis, size in enumerate(shape):
            if isinstance(size, int) or size.symbol in found:
                formula.add(f"if shape[{axis}] != {formula.size(size)}: return None")
            else:
                found[size.symbol] = formula.variable(f"shape[{axis}]", size.symbol)
                formula.add(f"if not 0 <= {found[size.symbol]} <= {LARGEST_SIZE}: return None")
    for size, exact, answer in guards:
        formula.add(f"if {'not ' * answer}{formula.size(size)} {'==' if exact else '>='} 0: return None")
    values = ", ".join(f"{formula.constant(symbol)}: {variable}" for symbol, variable in found.items())
    formula.add(f"return {formula.constant(Sizes)}({{{values}}})")
    return formula.function("shapes")
