"""Pads. PyTorch lists the amounts in pairs from the last axis backwards, and a negative amount crops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number
from lahar.graphs.model.builder import Result


def _padded(b: AtenBuilder, x: Result, pads: Sequence[Number], value: Result | None = None, **mode: str) -> Any:
    if all(amount == 0 for amount in pads):
        return x
    return b.Pad(x, b.sizes([*pads[::2], *pads[1::2]]), value, [-1 - n for n in range(len(pads) // 2)], **mode)


@lowers(aten.constant_pad_nd)
def constant_pad(b: AtenBuilder, x: Tensor, pads: Sequence[Number], value: Number = 0) -> Any:
    return _padded(b, x, pads, b.cast(value, x.dtype))


def _extend(mode: str, b: AtenBuilder, x: Tensor, pads: Sequence[Number]) -> Any:
    """PyTorch pads before it crops, and ONNX crops first."""
    return _padded(b, _padded(b, x, [sympy.Max(n, 0) for n in pads], mode=mode), [sympy.Min(n, 0) for n in pads])


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(partial(_extend, "reflect"))
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(partial(_extend, "edge"))
