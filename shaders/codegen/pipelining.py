"""Software pipelining: a loop's loads from global memory are started one iteration early, and wait in registers.

    before the loop   | iteration 0            | iteration 1
    load 0            | load 1 ............... | load 2 ...............
                      |     arithmetic on 0    |     arithmetic on 1

What waits is the words as they were loaded, so packed weights stay packed until they are multiplied. The loop's body
reads its elements as any kernel does. A load whose address follows from another in the same iteration is not early.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lahar.graphs.ir.sizes import Atom, Division, Size, product, symbols, terms
from lahar.shaders.codegen.tensors import Load, Tensors
from lahar.shaders.spirv.language import Builder, Var
from lahar.shaders.spirv.prefetch import prefetching


class Pipeline:
    """The early loads of a loop of `count` iterations. Making a pipeline starts the first iteration's loads.

    `read` reads what an iteration will. It is called once, to see what that loads, and the driver drops its results.
    """

    def __init__(self, k: Builder, tensors: Tensors, count: Size, read: Callable[[Size], object]) -> None:
        self._k, self._tensors, self._count = k, tensors, count
        # It stands for any iteration's number in the loads' positions, and is later replaced by a real one.
        self._any = k.symbol(k.index(0), 2 if count == 1 else count, varying=False)
        with tensors.recording_loads() as loads:
            read(self._any)
        self._loads = [load for load in loads if symbols(self._any) <= symbols(load.position)]
        with prefetching(k) as finish:
            first = self._start(0)
        finish()
        self._cells = [[k.cell(word) for word in words] for words in first]

    @contextmanager
    def iteration(self, number: Size) -> Iterator[None]:
        """Wraps one iteration, whose loads are done while the next one's are in flight.

        The last one repeats its own.
        """
        current = [[cell.get() for cell in cells] for cells in self._cells]
        following = self._k.clamp(number + 1, self._count)
        with prefetching(self._k) as finish:
            started = self._start(following)
        self._tensors.loaded = dict(zip(self._loads_of(number), current, strict=True))
        yield
        self._tensors.loaded = {}
        finish()
        for cells, words in zip(self._cells, started, strict=True):
            for cell, word in zip(cells, words, strict=True):
                cell.set(word)

    def _start(self, number: Size) -> list[list[Var]]:
        return [self._tensors.words(load) for load in self._loads_of(number)]

    def _loads_of(self, number: Size) -> list[Load]:
        return [load._replace(position=_substituted(load.position, self._any, number)) for load in self._loads]


def _substituted(size: Size, old: Size, new: Size) -> Size:
    def factor(atom: Atom) -> Size:
        if not isinstance(atom, Division):
            return new if atom.size == old else atom.size
        numerator = _substituted(atom.numerator, old, new)
        return numerator % atom.divisor if atom.remainder else numerator // atom.divisor

    return sum(coefficient * product(map(factor, atoms)) for atoms, coefficient in terms(size).items())
