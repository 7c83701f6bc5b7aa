"""Reads from a user's SPIR-V what it takes to launch it: its entry point, bindings, push constants and needs.

This is no validator. It finds the mismatches between a valid module and its layer, which might crash a driver.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from lahar.graphs.errors import GraphError

MAGIC, NEWEST = 0x07230203, 0x00010500
"""Vulkan 1.2 takes SPIR-V up to 1.5."""

LARGEST = 16 << 20


class _Op(IntEnum):
    Extension, EntryPoint, ExecutionMode, Capability = 10, 15, 16, 17
    TypeBool, TypeInt, TypeFloat, TypeVector, TypeMatrix = 20, 21, 22, 23, 24
    TypeArray, TypeRuntimeArray, TypeStruct, TypePointer = 28, 29, 30, 32
    Constant, ConstantComposite, SpecConstant, SpecConstantComposite = 43, 44, 50, 51
    FunctionEnd, Variable, Decorate, MemberDecorate = 56, 59, 71, 72


_GL_COMPUTE, _LOCAL_SIZE, _WORKGROUP_SIZE = 5, 17, 25
_BUFFER_BLOCK, _ARRAY_STRIDE, _BUILT_IN, _NON_WRITABLE, _BINDING, _SET, _OFFSET = 3, 6, 11, 24, 33, 34, 35
_UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 2, 4, 9, 12


class Interface(NamedTuple):
    entry: str
    workgroup: tuple[int, ...]
    writable: dict[int, bool]
    """For each binding of set 0, whether the kernel may write to it."""
    floats: dict[int, set[str]]
    """For each binding, the element type of each declaration: a float such as "float32", or "" for any other."""
    constants: dict[int, str]
    """For each word of the push constants that it declares, "f" for a float or "i" for an integer."""
    shared_bytes: int
    capabilities: frozenset[int]
    extensions: frozenset[str]


@lru_cache(maxsize=64)
def reflect(spirv: bytes) -> Interface:
    if len(spirv) % 4 or not 20 <= len(spirv) <= LARGEST or struct.unpack_from("<I", spirv)[0] != MAGIC:
        raise GraphError(f"its code is not SPIR-V of up to {LARGEST:,} bytes. Compile it, as with `glslang -V`")
    if (version := struct.unpack_from("<I", spirv, 4)[0]) > NEWEST:
        raise GraphError(f"its code is SPIR-V {version >> 16}.{version >> 8 & 255}. Compile it for Vulkan 1.2 or older")
    try:
        return _Module(struct.unpack(f"<{len(spirv) // 4}I", spirv)).interface()
    except (LookupError, ValueError, RecursionError):
        raise GraphError("its SPIR-V is damaged or cut short") from None


def _text(words: list[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


class _Module:
    def __init__(self, words: tuple[int, ...]) -> None:
        self._instructions: defaultdict[int, list[list[int]]] = defaultdict(list)
        self._types: dict[int, tuple[int, list[int]]] = {}
        self._bytes: dict[int, int] = {}
        start, op = 5, 0
        while start < len(words):
            count, op = divmod(words[start], 1 << 16)
            if not 0 < count <= len(words) - start:
                raise ValueError
            self._instructions[op].append(operands := list(words[start + 1 : start + count]))
            if _Op.TypeBool <= op <= _Op.TypePointer:
                self._types[operands[0]] = op, operands[1:]
            start += count
        if op != _Op.FunctionEnd:
            raise ValueError
        constants = (_Op.Constant, _Op.SpecConstant, _Op.ConstantComposite, _Op.SpecConstantComposite)
        self._constants = {name: value for op in constants for _, name, *value in self._instructions[op]}
        self._decorations = {(name, kind): value for name, kind, *value in self._instructions[_Op.Decorate]}
        self._member_decorations = {
            (name, n, kind): value for name, n, kind, *value in self._instructions[_Op.MemberDecorate]
        }

    def interface(self) -> Interface:
        entries = {
            _text(rest): name for model, name, *rest in self._instructions[_Op.EntryPoint] if model == _GL_COMPUTE
        }
        if len(entries) != 1 and "main" not in entries:
            raise GraphError(f"its SPIR-V needs one compute entry point, or one named 'main', but has {list(entries)}")
        entry = "main" if "main" in entries else next(iter(entries))
        writable: dict[int, bool] = {}
        floats: dict[int, set[str]] = {}
        constants: dict[int, str] = {}
        shared = 0
        for pointer, name, storage, *_ in self._instructions[_Op.Variable]:
            pointee = self._types[pointer][1][1]
            if (name, _BINDING) in self._decorations:
                binding = self._decorations[name, _BINDING][0]
                writable[binding] = self._is_writable(name, pointee, storage) or writable.get(binding, False)
                floats.setdefault(binding, set()).add(self._element(pointee))
            elif storage == _PUSH_CONSTANT:
                for count, (offset, kind) in enumerate(self._scalars(pointee, 0)):
                    if count == 64 or offset % 4:
                        raise GraphError("its push constants must be at most 64 whole words")
                    constants[offset // 4] = kind
            elif storage == _WORKGROUP:
                shared += self._size(pointee)
        capabilities = frozenset(number for (number,) in self._instructions[_Op.Capability])
        extensions = frozenset(map(_text, self._instructions[_Op.Extension]))
        workgroup = self._workgroup(entries[entry])
        return Interface(entry, workgroup, writable, floats, constants, shared, capabilities, extensions)

    def _workgroup(self, entry: int) -> tuple[int, ...]:
        """Returns the size of a workgroup. A constant that is marked as that size overrides the entry point's own."""
        sizes = [
            rest for name, mode, *rest in self._instructions[_Op.ExecutionMode] if (name, mode) == (entry, _LOCAL_SIZE)
        ]
        for (name, kind), value in self._decorations.items():
            if (kind, value) == (_BUILT_IN, [_WORKGROUP_SIZE]):
                sizes = [[self._constants[part][0] for part in self._constants[name]]]
        if not sizes or len(sizes[0]) != 3 or 0 in sizes[0]:
            raise GraphError("its SPIR-V declares no size for a workgroup, as `layout(local_size_x = 64) in;` would")
        return tuple(sizes[0])

    def _is_writable(self, name: int, pointee: int, storage: int) -> bool:
        op, members = self._types[pointee]
        is_buffer = storage == _STORAGE_BUFFER or (
            storage == _UNIFORM and (pointee, _BUFFER_BLOCK) in self._decorations
        )
        if not is_buffer or op != _Op.TypeStruct or self._decorations.get((name, _SET), [0]) != [0]:
            raise GraphError(f"its binding {self._decorations[name, _BINDING][0]} must be one storage buffer, at set 0")
        marked = all((pointee, place, _NON_WRITABLE) in self._member_decorations for place in range(len(members)))
        return not (marked or (name, _NON_WRITABLE) in self._decorations)

    def _element(self, name: int) -> str:
        match self._types[name]:
            case (_Op.TypeFloat, [bits]):
                return f"float{bits}"
            case (_Op.TypeVector | _Op.TypeMatrix | _Op.TypeArray, [part, _]):
                return self._element(part)
            case (_Op.TypeRuntimeArray | _Op.TypeStruct, [part]):
                return self._element(part)
        return ""

    def _scalars(self, name: int, offset: int) -> Iterator[tuple[int, str]]:
        """Yields the offset and kind of each number in a type.

        Every type has one, so the caller's limit bounds the work.
        """
        match self._types[name]:
            case (_Op.TypeInt | _Op.TypeFloat as op, [32, *_]):
                yield offset, "f" if op == _Op.TypeFloat else "i"
            case (_Op.TypeVector, [part, count]) if count:
                yield from (x for n in range(count) for x in self._scalars(part, offset + 4 * n))
            case (_Op.TypeArray, [part, length]) if count := self._constants[length][0]:
                (stride,) = self._decorations[name, _ARRAY_STRIDE]
                yield from (x for n in range(count) for x in self._scalars(part, offset + stride * n))
            case (_Op.TypeStruct, [_, *_] as members):
                for place, part in enumerate(members):
                    yield from self._scalars(part, offset + self._member_decorations[name, place, _OFFSET][0])
            case _:
                raise GraphError("its push constants must be 32-bit integers and floats")

    def _size(self, name: int) -> int:
        """Returns a type's bytes, without padding.

        An array whose length is a computed constant counts as one element.
        """
        if name not in self._bytes:
            match self._types[name]:
                case (_Op.TypeInt | _Op.TypeFloat, [bits, *_]):
                    size = bits // 8
                case (_Op.TypeVector | _Op.TypeMatrix, [part, count]):
                    size = count * self._size(part)
                case (_Op.TypeArray, [part, length]):
                    size = math.prod(self._constants.get(length, [])[:1]) * self._size(part)
                case (_Op.TypeStruct, members):
                    size = sum(map(self._size, members))
                case _:
                    size = 4
            self._bytes[name] = min(size, 1 << 32)
        return self._bytes[name]
