"""Elementwise operators."""

from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(b: AtenBuilder, x: Tensor, y: Tensor | Number, alpha: Number = 1) -> Any:
    return b.widened(x) + (b.widened(y) if alpha == 1 else b.widened(y) * b.widened(alpha))
