"""Sequences and optionals. While tracing, a sequence is a list of values, and an optional is its content or None.

So these operators cost nothing on the device. They also serve the sequences that a run keeps on the host
(graphs/tracing/containers.py), whose elements are arrays.
"""

from dataclasses import dataclass
from typing import Any

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import concat, insert_axis, pick
from lahar.graphs.ir.constants import known_integers
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.values import Value, constant
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import split as split_tensor

LONGEST_SPLIT = 1 << 16
"""The most elements that one SplitToSequence may give. Each is traced by itself."""


@dataclass(frozen=True)
class Items:
    elements: tuple[Any, ...]

    def place(self, position: Value | None, *, inserting: bool = False) -> int:
        """By default the last."""
        length = len(self.elements)
        index = length - (not inserting) if position is None else known_integers(position)[0]
        if not -length <= index < length + inserting:
            raise GraphError(f"position {index} is out of range for a sequence of {length}")
        return index + length if index < 0 else index


def _of_one_type(*elements: Any) -> None:
    if len(types := {x.dtype for x in elements}) > 1:
        raise GraphError(f"a sequence's tensors must have one type, but have {' and '.join(sorted(map(str, types)))}")


@operator("SequenceEmpty")
@operator("SequenceConstruct")
def construct(*elements: Value, dtype: int = 1) -> Items:
    _of_one_type(*elements)
    return Items(elements)


@operator("SequenceLength")
def length(sequence: Items) -> Value:
    return constant(len(sequence.elements), "int64")


@operator("SequenceAt")
def at(sequence: Items, position: Value) -> Any:
    return sequence.elements[sequence.place(position)]


@operator("SequenceInsert")
def insert(sequence: Items, x: Value, position: Value | None = None) -> Items:
    _of_one_type(x, *sequence.elements[:1])
    place = sequence.place(position, inserting=True)
    return Items((*sequence.elements[:place], x, *sequence.elements[place:]))


@operator("SequenceErase")
def erase(sequence: Items, position: Value | None = None) -> Items:
    place = sequence.place(position)
    return Items(sequence.elements[:place] + sequence.elements[place + 1 :])


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    if split is not None and split.rank:
        return Items(tuple(split_tensor(x, split, axis=axis, outputs=max(int(split.count), 1))))
    size, (each,) = x.shape[axis], [1] if split is None else known_integers(split)
    if each < 1 or (count := int(ceil_div(size, each))) > LONGEST_SPLIT:
        raise GraphError(f"its parts must have a length from 1 up, and be at most {LONGEST_SPLIT:,}")
    lengths: list[Any] = [*[each] * (count - 1), size - each * (count - 1)]
    parts = split_tensor(x, lengths, axis=axis, outputs=count) if count else []
    return Items(tuple(part if keepdims or split is not None else pick(part, axis, 0) for part in parts))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Items, *, axis: int, new_axis: int = 0) -> Value:
    if not (parts := [x if isinstance(x, Value) else constant(x) for x in sequence.elements]):
        raise GraphError("its sequence is empty")
    return concat([insert_axis(x, axis) for x in parts] if new_axis else parts, axis)


@operator("Optional")
def optional(x: Value | Items | None = None, *, type: str = "") -> Value | Items | None:
    return x


@operator("OptionalHasElement")
def has_element(x: Value | Items | None = None) -> Value:
    return constant(x is not None)


@operator("OptionalGetElement")
def get_element(x: Value | Items | None) -> Value | Items:
    if x is None:
        raise GraphError("its optional is empty")
    return x
