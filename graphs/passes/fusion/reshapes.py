"""Removes a reshape that the view after it undoes, as when heads are put side by side and then split again.

Fusion looks through only a few views, so each one that is gone may save a step.
"""

from lahar.graphs.ir.primitives import Reshape, View, Walk
from lahar.graphs.ir.sizes import product
from lahar.graphs.ir.values import Value, view
from lahar.graphs.passes.rewrite import Context


def cancel_reshape(value: Value, context: Context) -> Value | None:
    (reshaped,), shown = value.inputs, value.primitive
    if not isinstance(shown, View) or reshaped.primitive != Reshape() or any(start != 0 for start in shown.starts):
        return None
    source, shape = reshaped.inputs[0], reshaped.shape
    # An axis of the view is one of the source's if it has the same size and the same stride, in row-major order.
    axes = {(size, product(source.shape[axis + 1 :])): Walk(axis) for axis, size in enumerate(source.shape)}
    walks = [
        walk and axes.get((size, walk.step * product(shape[walk.axis + 1 :])))
        for walk, size in zip(shown.walks, value.shape, strict=True)
    ]
    found = [walk for walk in walks if walk]
    is_same = len(set(found)) == len(found) == sum(walk is not None for walk in shown.walks)
    return view(source, value.shape, walks) if is_same and 0 not in source.shape else None
