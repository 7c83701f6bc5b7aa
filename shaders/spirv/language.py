"""The language that kernels are written in: typed scalars, structured control flow and symbolic indices.

Python runs once, while the kernel is built, so a Python loop is unrolled and `Builder.loop` is not. Repeating an
expression is free: it is emitted once in each scope. Optimising the rest is the driver's work.

Float arithmetic happens exactly as it is written. Left alone, Mesa turns (1 - x) + 1e-8 into 1 - x, and (1 - mask) *
-inf into NaN. Only an explicit `Glsl.Fma` is the driver's to fuse or not, so that is what accumulators use.
Where marking an instruction as exact is slow, a sum or a product is itself spelt as an Fma (`_as_fma`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

from lahar.graphs.ir.dtypes import DType, Scalar
from lahar.graphs.ir.sizes import Atom, Division, Size, Symbol, below, multiple_of, product, symbols, terms
from lahar.graphs.ir.target import Target
from lahar.shaders.spirv.assembler import (
    BOOL,
    F32,
    I32,
    U32,
    U64,
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    Module,
    Op,
    Scope,
    Storage,
)
from lahar.shaders.spirv.indices import Alias, is_positive, is_size, slowest_first, split_long_sums
from lahar.shaders.spirv.instructions import InstructionWriter

_FLOAT_ARITHMETIC = {Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.FNegate}


def _binary(result: DType | None = None, **by_kind: Op) -> Callable[[Var, Number], Var]:
    """Makes an operator of `Var` from its instruction for each kind of type."""

    def operator(x: Var, other: Number) -> Var:
        k, dtype = x.k, x.dtype
        y = other if isinstance(other, Var) else k.constant(other, dtype)
        return k.op(by_kind[dtype.kind], dtype if result is None else result, x, y)

    return operator


_OR = _binary(b=Op.LogicalOr, i=Op.BitwiseOr, u=Op.BitwiseOr)


@dataclass(eq=False, slots=True)  # Not frozen, which would make one three times as slow to build.
class Var:
    """A scalar in a register. It is never assigned again."""

    k: Builder
    id: int
    dtype: DType

    __add__ = _binary(f=Op.FAdd, i=Op.IAdd, u=Op.IAdd)
    __sub__ = _binary(f=Op.FSub, i=Op.ISub, u=Op.ISub)
    __mul__ = _binary(f=Op.FMul, i=Op.IMul, u=Op.IMul)
    __truediv__ = _binary(f=Op.FDiv, i=Op.SDiv, u=Op.UDiv)
    __and__ = _binary(b=Op.LogicalAnd, i=Op.BitwiseAnd, u=Op.BitwiseAnd)
    __xor__ = _binary(b=Op.LogicalNotEqual, i=Op.BitwiseXor, u=Op.BitwiseXor)
    __lshift__ = _binary(i=Op.ShiftLeftLogical, u=Op.ShiftLeftLogical)
    __rshift__ = _binary(i=Op.ShiftRightArithmetic, u=Op.ShiftRightLogical)
    __lt__ = _binary(BOOL, f=Op.FOrdLessThan, i=Op.SLessThan, u=Op.ULessThan)
    __le__ = _binary(BOOL, f=Op.FOrdLessThanEqual, i=Op.SLessThanEqual, u=Op.ULessThanEqual)
    equals = _binary(BOOL, b=Op.LogicalEqual, f=Op.FOrdEqual, i=Op.IEqual, u=Op.IEqual)

    def __or__(self, other: Number) -> Var:  # Spelt out, or mypy would take `Var.__or__` for the one that makes unions.
        return _OR(self, other)

    def __gt__(self, other: Number) -> Var:
        return self.k.like(other, self) < self

    def __radd__(self, other: Scalar) -> Var:
        return self + other

    def __rsub__(self, other: Scalar) -> Var:
        return self.k.like(other, self) - self

    def __rmul__(self, other: Scalar) -> Var:
        return self * other

    def __rtruediv__(self, other: Scalar) -> Var:
        return self.k.like(other, self) / self

    def __neg__(self) -> Var:
        return self.k.op(Op.FNegate if self.dtype.kind == "f" else Op.SNegate, self.dtype, self)

    def __invert__(self) -> Var:
        return self.k.op(Op.LogicalNot, BOOL, self)

    def select(self, if_true: Var, if_false: Number) -> Var:
        return self.k.op(Op.Select, if_true.dtype, self, if_true, self.k.like(if_false, if_true))

    def call(self, function: Glsl, *others: Number) -> Var:
        k, operands = self.k, [(x if isinstance(x, Var) else self.k.constant(x, self.dtype)).id for x in others]
        result = k.pure(Op.ExtInst, k.module.scalar(self.dtype), k.module.glsl, function, self.id, *operands)
        return Var(k, result, self.dtype)

    def reinterpreted(self, dtype: DType) -> Var:
        """Returns the same bits as an integer of the other signedness. No instruction is needed."""
        return Var(self.k, self.id, dtype)


Number: TypeAlias = Var | Scalar


class BitField(NamedTuple):
    """The number in `width` bits of a word, from bit `start` up, less a zero point."""

    word: Var
    start: int
    width: int
    zero: int = 0


class Cell:
    """A mutable variable of one invocation, such as an accumulator."""

    def __init__(self, initial: Var) -> None:
        self._k, self._dtype, self._type = initial.k, initial.dtype, initial.k.module.scalar(initial.dtype)
        self._variable = initial.k.module.variable(Storage.Function, self._type)
        self.set(initial)

    def get(self) -> Var:
        return Var(self._k, self._k.emit(Op.Load, self._type, self._variable), self._dtype)

    def set(self, value: Var) -> None:
        self._k.statement(Op.Store, self._variable, value.id)


class Builder(InstructionWriter):
    """Builds one kernel, launched as `waves` runs of `groups` workgroups. A wave may read what earlier waves wrote.

    `wave`, `group` and `lane` say which invocation this is. What differs from one dispatch to the next is a push
    constant, which is recorded with the dispatch. What follows from the free sizes lies in a uniform buffer, which a
    run fills.

    Indices are symbolic sizes, so that their arithmetic simplifies before anything is emitted. `index` turns one into a
    register, and `symbol` a register into one. A symbol must always be below its extent, since loads rely on that to
    skip their clamps.
    """

    def __init__(self, target: Target, groups: Size, lanes: int, *, subgroups: bool = False, waves: Size = 1) -> None:
        """With `subgroups`, the kernel requires full subgroups of the target's size, and `lane` counts through them."""
        super().__init__(Module(target.widths))
        self.target, self.groups, self.lanes, self.waves = target, groups, lanes, waves
        self.subgroup = target.subgroup if subgroups or (target.subgroup_is_simd and lanes == target.subgroup) else 0
        self.is_one_vector = target.uniform_pointers and lanes == self.subgroup
        """Whether the workgroup is one CPU vector, on a driver that treats what all its lanes share as a scalar."""
        self.shared_bytes = 0
        self.parameters: list[str] = []
        """What each word of the push constants holds, by name."""
        self.sizes: list[Size] = []
        """What each word of the uniform buffer holds."""
        self.iterations: Size = 0
        self.fp16_sources: dict[int, tuple[Var, int]] = {}
        """For each float that was unpacked from fp16, the word that it came from and which half of that word."""
        self.bit_fields: dict[int, BitField] = {}
        """The codes that were cut from words, and the floats that were made of those (codegen/bit_fields.py)."""
        self.prefetched: set[int] | None = None
        """While `prefetching` (prefetch.py), the results of the loads from tensors."""
        self.uniform_conditions: set[int] = set()
        """The ids of the results of `inside` that are the same in all lanes."""
        self._literals: dict[Hashable, Var] = {}
        self._enclosing_loops: list[Size] = []
        self._bound: dict[Atom, Var] = {}
        self._depths: dict[Atom, int] = {}
        self._varying: set[Atom] = set()
        self._constants = self.module.variable(
            Storage.PushConstant, self.module.block(self.module.scalar(U32), 4, target.push_words)
        )
        if target.preserves_nan:
            self.module.capabilities.add(Capability.SignedZeroInfNanPreserve)

        self.group = self.symbol(
            self._built_in(BuiltIn.WorkgroupId) + self.push_constant("first"), groups, varying=False
        )
        self.wave = 0 if waves == 1 else self.symbol(self.push_constant("wave"), waves, varying=False)
        if self.subgroup:
            self.module.capabilities |= {Capability.GroupNonUniform}
            self.lane = self.symbol(self._built_in(BuiltIn.SubgroupLocalInvocationId), self.subgroup)
            if lanes > self.subgroup:
                self.lane += self.subgroup * self.symbol(self._built_in(BuiltIn.SubgroupId), lanes // self.subgroup)
        else:
            self.lane = self.symbol(self._built_in(BuiltIn.LocalInvocationId), lanes)

    def finish(self) -> bytes:
        """Returns the SPIR-V.

        It also drops the keys that hold weights, since only the cycle collector frees a builder.
        """
        self._in_scope.clear()
        return self.module.assemble(self.lanes)

    # Scalars

    def op(self, op: Op, dtype: DType, *operands: Var) -> Var:
        """Emits an instruction on scalars. `Int64Builder` overrides this to emulate those that a device lacks."""
        return self.native(op, dtype, *operands)

    def native(self, op: Op, dtype: DType, *operands: Var) -> Var:
        if not self.target.marks_exact and op in (Op.FAdd, Op.FSub, Op.FMul) and dtype == F32:
            return self._as_fma(op, *operands)
        result = Var(self, self.pure(op, self.module.scalar(dtype), *[operand.id for operand in operands]), dtype)
        return self.exact(result) if op in _FLOAT_ARITHMETIC else result

    def exact(self, result: Var) -> Var:
        """Forbids the driver to merge or regroup the instruction that made a value with those around it."""
        self.module.exact.add(result.id)
        return result

    def _as_fma(self, op: Op, x: Var, y: Var) -> Var:
        """Spells x * y as x * y + -0, and x ± y as x * 1 ± y, which are the same to the last bit and one instruction.

        The driver is shown no constant in it. So even with fast math it has no sum to regroup and no product to fuse,
        as long as it keeps an Fma whole. Metal's specification promises that, and SPIRV-Cross relies on it too.
        """
        x, y = self._hidden(x), self._hidden(y)
        if op is Op.FMul:
            return x.call(Glsl.Fma, y, self._hidden(self.like(-0.0, x)))
        return x.call(Glsl.Fma, self._hidden(self.like(1, x)), y if op is Op.FAdd else -y)

    def _hidden(self, x: Var) -> Var:
        """Returns the same float, but not as a constant that the driver can see."""
        if x not in self._literals.values():
            return x
        return self.op(Op.Bitcast, F32, self.op(Op.Bitcast, U32, x) ^ self.hidden_zero())

    def vector(self, parts: Sequence[Var]) -> int:
        if len(parts) == 1:
            return parts[0].id
        return self.pure(Op.CompositeConstruct, self.module.vector(parts[0].dtype, len(parts)), *(x.id for x in parts))

    def part(self, vector: int, number: int, dtype: DType) -> Var:
        return Var(self, self.pure(Op.CompositeExtract, self.module.scalar(dtype), vector, number), dtype)

    def broadcast(self, value: Var, lane: int) -> Var:
        """Returns a value as one lane of the subgroup holds it. That lane must be active."""
        self.module.capabilities.add(Capability.GroupNonUniformBallot)
        scope = self.constant(Scope.Subgroup, U32)
        return self.native(Op.GroupNonUniformBroadcast, value.dtype, scope, value, self.index(lane))

    def constant(self, number: Scalar, dtype: DType) -> Var:
        key = number or repr(number), dtype  # -0.0 equals 0.0.
        if (known := self._literals.get(key)) is None:
            known = self._literals[key] = Var(self, self.module.constant(number, dtype), dtype)
        return known

    def like(self, number: Number, model: Var) -> Var:
        """Returns a number as a constant of the model's type. A `Var` is returned as it is."""
        return number if isinstance(number, Var) else self.constant(number, model.dtype)

    def cell(self, initial: Var) -> Cell:
        return Cell(initial)

    # Indices

    def index(self, size: Size) -> Var:
        """Emits a symbolic index as an int32."""
        if isinstance(size, int):
            return self.constant(size, I32)
        return self._in_scope.get(size) or self.once(size, lambda: self._sum(size))

    def symbol(self, value: Var, extent: Size, *, varying: bool = True) -> Size:
        """Makes a register a symbolic index. It is not clamped: the caller guarantees that it is below `extent`."""
        return self._bind(Symbol(f"i{len(self._bound)}", extent=extent), value, varying)

    def assume_below(self, index: Size, extent: Size) -> Size:
        """Returns the same index, marked as below `extent` so that loads skip their clamp. The caller guarantees it."""
        if extent == 1:
            return 0
        return self._bind(Alias(f"i{len(self._bound)}", index, extent), self.index(index), self.varies(index))

    def clamp(self, index: Size, extent: Size) -> Size:
        """Returns the index, or `extent` - 1 if the index is out of range."""
        if below(index, extent):
            return index
        if extent == 1:
            return 0
        value = self.index(index).call(Glsl.UMin, self.index(extent - 1))
        return self._bind(Alias(f"i{len(self._bound)}", index, extent), value, self.varies(index))

    def clamped_symbol(self, value: Var, extent: Size) -> Size:
        """Returns a symbol for an index that comes from data.

        It is clamped below `extent`, so it is safe to load from.
        """
        return self.symbol(value.call(Glsl.UMin, self.last_index(extent)), extent)

    def wide_index(self, size: Size) -> tuple[Var, Var]:
        """Returns the low and the high word of a size that may not fit in 32 bits. The host computes both."""
        low, high = (self.index(x) if isinstance(x, int) else self._uniform(x) for x in (size, size // 2**32))
        return low.reinterpreted(U32), high.reinterpreted(U32)

    def last_index(self, count: Size) -> Var:
        """Returns the highest index into `count` things, or 0 if there are none.

        Even an empty tensor allows one load.
        """
        return self.index(max(count - 1, 0)) if isinstance(count, int) else self.index(count - 1).call(Glsl.SMax, 0)

    def varies(self, index: Size) -> bool:
        """Whether the lanes of a workgroup may disagree on an index."""
        return not self._varying.isdisjoint(symbols(index))

    def inside(self, *ranges: tuple[Size, Size]) -> Var | None:
        """Emits the test that 0 <= index < extent for each pair. Returns None if that is certain."""
        tests, is_uniform = [], True
        for index, end in ranges:
            if self.target.uniform_pointers and self.starts_vector(index - self.lane) and multiple_of(end, self.lanes):
                index -= self.lane
            for width in (8, 4):
                offset = terms(index).get((), 0) % width
                if multiple_of(index - offset, width) and multiple_of(end, width):
                    index -= offset  # So that the elements of a vector visibly share one answer.
            if not below(index, end):
                tests.append(self.index(index).reinterpreted(U32) < self.index(end))
                is_uniform = is_uniform and not self.varies(index) and not self.varies(end)
        if not tests:
            return None
        result = reduce(Var.__and__, tests)
        if is_uniform:
            self.uniform_conditions.add(result.id)
        return result

    def starts_vector(self, index: Size) -> bool:
        """Whether the workgroup is one subgroup, and the index is a multiple of its width on which all lanes agree."""
        return self.lanes == self.subgroup and not self.varies(index) and multiple_of(index, self.lanes)

    def push_constant(self, name: str) -> Var:
        """Loads a push constant. shaders/launch.py knows the names, and gives each its value."""
        if name not in self.parameters:
            self.parameters.append(name)
        return self._word(Storage.PushConstant, self._constants, 0, self.parameters.index(name))

    def hidden_zero(self) -> Var:
        """Returns a zero that the driver cannot fold, as it does not know that no workgroup's number is negative."""
        return self.once("hidden zero", lambda: self.push_constant("first").reinterpreted(U32) >> 31)

    def _uniform(self, size: Size) -> Var:
        if size not in self.sizes:
            self.sizes.append(size)
            self.module.uniform_words += 1
        return self._word(Storage.Uniform, self.module.uniforms, self.sizes.index(size))

    def _word(self, storage: Storage, variable: int, *path: int) -> Var:
        word = self.module.scalar(U32)
        chain = self.pure(Op.AccessChain, self.module.pointer(storage, word), variable, *map(self.module.word, path))
        return Var(self, self.pure(Op.Load, word, chain), I32)

    def _bind(self, symbol: Symbol, value: Var, varying: bool) -> Size:
        self._bound[symbol], self._depths[symbol] = value, self._depth
        if varying:
            self._varying.add(symbol)
        return symbol.size

    def _sum(self, size: Size) -> Var:
        if offset := terms(size).get((), 0):
            return self.index(size - offset) + offset
        with_long_sums, rest = split_long_sums(size)
        parts = [reduce(Var.__mul__, map(self._atom, atoms), self._uniform(x)) for atoms, x in with_long_sums.items()]
        for atoms, coefficient in slowest_first(rest, self._depths, self._varying):
            factors = [self._atom(atom) for atom in atoms] + [self.index(coefficient)] * (coefficient != 1)
            parts.append(reduce(Var.__mul__, factors))
        return reduce(Var.__add__, parts)

    def _atom(self, atom: Atom) -> Var:
        if atom in self._bound:
            return self._bound[atom]
        if isinstance(atom, Division) and (not is_size(atom) or (atom.nonnegative and atom.remainder)):
            if atom.remainder:
                return self.index(atom.numerator - atom.numerator // atom.divisor * atom.divisor)
            return self.once(atom, lambda: self._quotient(self.index(atom.numerator).reinterpreted(U32), atom.divisor))
        return self._uniform(atom.size)

    def _quotient(self, numerator: Var, divisor: Size) -> Var:
        """Divides an index.

        A CPU divides slowly, so there it multiplies by a size's reciprocal, which the host computes.

        With m = 2⁶³ // d + 1, x * m >> 63 is x // d for every x below 2³² and d below 2³¹.
        """
        if isinstance(divisor, int) or not self.target.uniform_pointers or not all(map(is_size, symbols(divisor))):
            return (numerator / self.index(divisor)).reinterpreted(I32)
        x, low, high = (self.op(Op.UConvert, U64, x) for x in (numerator, *self.wide_index(2**63 // divisor + 1)))
        return self.op(Op.UConvert, U32, x * high + (x * low >> 32) >> 31).reinterpreted(I32)

    def _built_in(self, which: BuiltIn) -> Var:
        scalar = which in (BuiltIn.SubgroupId, BuiltIn.SubgroupLocalInvocationId)
        type_ = self.module.vector(U32, 1 if scalar else 3)
        variable = self.module.variable(Storage.Input, type_)
        self.module.decorate(variable, Decoration.BuiltIn, which)
        loaded = self.emit(Op.Load, type_, variable)
        return Var(self, loaded if scalar else self.emit(Op.CompositeExtract, self.module.scalar(U32), loaded, 0), I32)

    # Control flow

    @contextmanager
    def when(self, condition: Var | None, *, uniform: bool = False) -> Iterator[None]:
        """Runs the body if the condition holds or is None.

        With `uniform`, the caller guarantees that all lanes agree.
        """
        if condition is None:
            yield
            return
        with self._if_block(condition.id, diverges=not uniform and condition.id not in self.uniform_conditions):
            yield

    @contextmanager
    def loop(self, count: Size, most: Size | None = None) -> Iterator[Size]:
        """Runs the body for each index below `count`, on which all lanes must agree.

        If the kernel itself has computed that count, `most` bounds it in sizes that the host knows.

        The test is at the end. After a test at the start, lavapipe goes through the body once more with every lane
        switched off, which takes as long as any other iteration and still loads from addresses that lanes share.
        """
        if count == 1:
            yield 0
            return
        # Lavapipe keeps a counter in a vector, and to use it as a scalar it stalls to find a lane that is on. Where all
        # lanes are on, the kernel reads lane 0's counter instead. The lanes count from different numbers, or Mesa would
        # drop that read. They count from -lane: Mesa would keep `lane` itself in the counter's register, and no longer
        # see it as a constant.
        by_lane = self.is_one_vector and not self.diverged
        counter, end = self.cell(self.index(-self.lane if by_lane else 0)), self.index(count)
        some = None if is_positive(count) else self.inside((0, count))
        with self.when(some), self.do_while(count if most is None else most, uniform=True) as again:
            own = counter.get()
            iteration = self.broadcast(own, 0) if by_lane else own
            yield self.symbol(iteration, count, varying=False)
            counter.set(own + 1)
            again(iteration + 1 < end)

    @contextmanager
    def do_while(self, most: Size, *, uniform: bool = False) -> Iterator[Callable[[Var], None]]:
        """Runs the body at least once and at most `most` times. The body ends by passing on the condition for going on.

        Unless the loop is `uniform`, so that all lanes leave together, the body may have no barrier, and nothing that
        it computes may be used after it. Mesa 22 can give a lane that left early the value of a later iteration.
        """
        self.iterations += product(self._enclosing_loops) * most
        self._enclosing_loops.append(most)
        with self._loop_block(may_unroll=self.target.unrolls, diverges=not uniform) as go_on_if:
            yield lambda condition: go_on_if(condition.id)
        self._enclosing_loops.pop()
