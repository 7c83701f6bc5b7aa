"""Tells sharding.py which values would be stored as too large a tensor, and what a way of computing them would move.

Sharding comes before fusion, so it has to foresee which values are stored. A *lazy* value is one that its reader will
compute for itself, such as a view, a concatenation, dequantised weights or attention's logits. To read a lazy value is
to read the stored tensors behind it.
"""

from functools import cache

from lahar.graphs.ir.primitives import (
    Concat,
    IndexedWeights,
    Iota,
    Map,
    MatMul,
    Pad,
    PoolRows,
    Words,
    broadcasts,
    slides,
)
from lahar.graphs.ir.sizes import traced_value
from lahar.graphs.ir.steps import is_free, is_view, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.matmul import DEQUANTIZING

UNPACKING_OPERANDS = 5
"""A matmul's left side, indices, codes, scales and zero points. With fewer bindings, weights may be stored unpacked."""


def traced_bytes(value: Value) -> int:
    """Returns a value's bytes in this trace. It needs no guard: any sharding is right, and stored sizes are guarded."""
    return traced_value(value.count) * value.dtype.itemsize


class Oversize:
    """Measures values against the size of one shard. It remembers its answers, since values never change."""

    def __init__(self, target: Target, shard_bytes: int) -> None:
        self._target, self._shard_bytes = target, shard_bytes
        self.is_packed_weights, self._is_logits = cache(self._follows_packed_weights), cache(self._follows_scores)
        self._excesses: dict[Value, int] = {}

    def is_lazy(self, value: Value) -> bool:
        """Whether the value's readers compute it for themselves, so that it is left as it is until one slices it."""
        if value.folded:
            return is_view(value)
        only_moves = is_free(value) or isinstance(value.primitive, Concat | Pad | Iota)
        return self.is_packed_weights(value) | self._is_logits(value) | only_moves  # `|` fills both caches in order.

    def is_too_large(self, value: Value) -> bool:
        """Whether the value might be stored, and would then be larger than a shard."""
        if broadcasts(value) or slides(value) or isinstance(without_views(value).primitive, PoolRows | IndexedWeights):
            return False
        if self.is_packed_weights(value) and self._target.max_operands >= UNPACKING_OPERANDS:
            return False
        return traced_bytes(value) > self._shard_bytes

    def excess(self, value: Value) -> int:
        """Returns the bytes of the largest oversized tensor that reading the value touches, or 0 if there is none."""
        for x in toposort([value], lambda x: x in self._excesses or not self.is_lazy(x)):
            if x not in self._excesses:
                behind = [self._excesses[source] for source in x.inputs] if self.is_lazy(x) else []
                self._excesses[x] = max([traced_bytes(x) if self.is_too_large(x) else 0, *behind])
        return self._excesses[value]

    def step_excess(self, value: Value) -> int:
        """Returns the total `excess` of what the device holds to compute a value: the value and its inputs."""
        return sum(map(self.excess, (value,) if value.folded else (value, *value.inputs)))

    def traffic(self, value: Value) -> int:
        """Estimates the bytes that computing a value moves. A tensor also counts once whole, however little is read."""
        total, behind = traced_bytes(value), toposort(value.inputs, lambda x: not self.is_lazy(x))
        for reader in [value, *filter(self.is_lazy, behind)]:
            for size in (traced_bytes(x) for x in reader.inputs if not self.is_lazy(x)):
                total += size + (min(size, traced_bytes(reader)) if is_view(reader) else size)
        return total

    def _follows_packed_weights(self, value: Value) -> bool:
        """Whether the value follows from packed or indexed weights alone, which a matmul unpacks for itself."""
        if value.folded or not isinstance(value.primitive, DEQUANTIZING | Words):
            return isinstance(value.primitive, IndexedWeights)
        return all(x.folded or self.is_packed_weights(x) for x in value.inputs)

    def _follows_scores(self, value: Value) -> bool:
        """Whether the value lies between attention's scores and its logits, which its kernel computes for itself."""
        if isinstance(value.primitive, MatMul):
            return value.primitive.scores
        is_elementwise = isinstance(value.primitive, Map) or is_view(value)
        return is_elementwise and not value.folded and any(map(self._is_logits, value.inputs))
