"""Puts the operands of a matrix product into the form that its kernels read fastest."""

from lahar.graphs.arrays import copy, move_axis, narrow, pad, reduce, reshape
from lahar.graphs.layout import fastest_axis
from lahar.graphs.primitives import Map, MatMul, Pad, Reshape, Unfolded, View
from lahar.graphs.sizes import ceil_div
from lahar.graphs.target import Target
from lahar.graphs.values import Value, ancestry, broadcast, make

DEEPEST = 1 << 17
"""A product with a longer sum is left to the reductions, which split."""


UNPACKING = Map | View | Reshape | Pad


def panel_width(target: Target) -> int:
    """How many columns of a weight are stored together: one tile's on a software driver, and about one on a GPU."""
    if target.family == "software":
        return target.subgroup * (2 if target.uniform_pointers else 4)
    return 64


def unpacks(value: Value) -> bool:
    """Whether it is made of packed weights and constants alone, element by element."""
    sources = ancestry([value], lambda x: x.folded or not isinstance(x.primitive, UNPACKING))
    return (
        not value.folded
        and all(x.folded or isinstance(x.primitive, UNPACKING) for x in sources)
        and any(isinstance(x.primitive, Unfolded) and x.dtype.kind in "iu" for x in sources)
    )


def prepare_product(value: Value, target: Target) -> Value | None:
    if not isinstance(value.primitive, MatMul):
        return None
    a, b = value.inputs
    if value.dtype.name not in ("float16", "float32") or b.shape[-1] == 1 or a.shape[-1] == 0 or a.shape[-1] > DEEPEST:
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return reshape(reduce("add", terms, [-2]), value.shape)

    # Only one copy is kept of a right side that is repeated over the batch.
    shape = b.shape
    for axis, walk in enumerate(b.primitive.walks[:-2] if isinstance(b.primitive, View) else ()):
        b = b if walk else narrow(b, axis, 0, 1)
    if b.folded and shape[-1] >= panel_width(target):
        b = _in_panels(b, panel_width(target))
    elif fastest_axis(b) != b.rank - 1 and (target.family == "software" or b.folded):
        b = copy(b)
    return make(MatMul(), [a, broadcast(b, shape)], value.shape)


def _in_panels(weights: Value, width: int) -> Value:
    """The same matrix, stored a panel of columns at a time, so that a workgroup reads one straight run."""
    *rest, columns = weights.shape
    panels = ceil_div(columns, width)
    split = reshape(pad(weights, [(0, panels * width - columns)]), (*rest, panels, width))
    packed = move_axis(copy(move_axis(split, -2, -3)), -3, -2)
    return narrow(reshape(packed, (*rest, panels * width)), len(rest), 0, columns)
