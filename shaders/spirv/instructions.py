"""Writes the body of a kernel's `main` as SPIR-V ids. language.py builds typed scalars and indices on top of it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lahar.shaders.spirv import assembler
from lahar.shaders.spirv.assembler import Module, Op, instruction

T = TypeVar("T")


class InstructionWriter:
    """Appends instructions and structured blocks to a module, and reuses the results that are still in scope.

    SPIR-V allows a result only where its block is sure to have run. So each block is a scope, and whatever `once` and
    `pure` remember inside a block is forgotten at its end.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.diverged = False
        """Whether some lanes may be inactive in the current block."""
        self._depth = 1
        """How many scopes enclose the current block."""
        self._in_scope: dict[Hashable, Any] = {}
        """What `once` has computed that is still in scope, oldest first."""

    def statement(self, op: Op, *operands: int) -> None:
        self.module.body += instruction(op, *operands)

    def emit(self, op: Op, type_: int, *operands: int) -> int:
        """Emits an instruction and returns its result. This is hot, so `new_id` and `instruction` are written out."""
        module = self.module
        module.ids = result = module.ids + 1
        module.body += (len(operands) + 3 << 16 | op, type_, result, *operands)
        return result

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns what `compute` gave for this key earlier if that is still in scope, and otherwise calls it."""
        result: T | None = self._in_scope.get(key)
        if result is None:
            result = self._in_scope[key] = compute()
        return result

    def pure(self, op: Op, type_: int, *operands: int) -> int:
        """Emits an instruction with no side effect, unless its result is in scope.

        This is hot, so `once` is written out.
        """
        key = op, type_, operands
        if (result := self._in_scope.get(key)) is None:
            result = self._in_scope[key] = self.emit(op, type_, *operands)
        return result

    @contextmanager
    def _if_block(self, condition: int, *, diverges: bool) -> Iterator[None]:
        body, after = self.module.new_id(), self.module.new_id()
        self.statement(Op.SelectionMerge, after, assembler.CONTROL_NONE)
        self.statement(Op.BranchConditional, condition, body, after)
        self.statement(Op.Label, body)
        with self._scope(diverges=diverges):
            yield
        self.statement(Op.Branch, after)
        self.statement(Op.Label, after)

    @contextmanager
    def _loop_block(self, *, may_unroll: bool, diverges: bool) -> Iterator[Callable[[int], None]]:
        """Emits a do-while loop. Its body ends by passing the condition for going on to the function that is given."""
        header, body, tail, after = (self.module.new_id() for _ in range(4))
        conditions: list[int] = []
        self.statement(Op.Branch, header)
        self.statement(Op.Label, header)
        control = assembler.CONTROL_NONE if may_unroll else assembler.CONTROL_DONT_UNROLL
        self.statement(Op.LoopMerge, after, tail, control)
        self.statement(Op.Branch, body)
        self.statement(Op.Label, body)
        with self._scope(diverges=diverges):
            yield conditions.append
        self.statement(Op.Branch, tail)
        self.statement(Op.Label, tail)
        self.statement(Op.BranchConditional, conditions.pop(), header, after)
        self.statement(Op.Label, after)

    @contextmanager
    def _scope(self, *, diverges: bool) -> Iterator[None]:
        outer, diverged = len(self._in_scope), self.diverged
        self._depth, self.diverged = self._depth + 1, diverged or diverges
        yield
        self._depth, self.diverged = self._depth - 1, diverged
        while len(self._in_scope) > outer:
            self._in_scope.popitem()
