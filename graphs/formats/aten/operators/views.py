"""Operators that rearrange elements."""

from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def view(b: AtenBuilder, x: Tensor, *sizes_or_axes: Any) -> Any:
    return b.reshape(x, b.result.shape)
