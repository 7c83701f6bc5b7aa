import numpy as np
import pytest

from lahar.graphs.tracing.batching_proof import BatchAxes, batch_axes
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from tests.answers import normal
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device


def verdict(layers, batch):
    return batch_axes(trace(Stage.of(graph_of(layers, x=("batch", 4))), {"x": (batch, 4)}, {}))


def size(b, x, axis):
    return b.Gather(b.Shape(x), axis)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    ("layers", "axis"),
    [
        (lambda b, x: b.Softmax(x @ normal(4, 4)), 0),
        (lambda b, x: b.Transpose(x), 1),
        (lambda b, x: b.Reshape(b.Reshape(x, [-1, 2]) @ normal(2, 3), [-1, 6]), 0),
        (lambda b, x: x / b.Cast(size(b, x, 1), to="float32"), 0),
        (lambda b, x: b.Concat(x, b.Expand(np.float32(1), b.Shape(x)), axis=1), 0),
    ],
)
def test_independent_rows_are_accepted(layers, axis, batch):
    assert verdict(layers, batch) == BatchAxes({"x": 0}, {"y": axis})


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda b, x: x / b.Cast(size(b, x, 0), to="float32"), "size of the batch as data"),
        (lambda b, x: x + b.Unsqueeze(b.Cast(b.Range(0, size(b, x, 0), 1), to="float32"), [1]), "counts along"),
        (lambda b, x: x @ b.Transpose(x), "two axes"),
        (lambda b, x: x @ (b.Transpose(x) @ x), "sums over"),
        (lambda b, x: x / b.ReduceMax(x), "reduces over"),
        (lambda b, x: b.Softmax(x, axis=0), "reduces over"),
        (lambda b, x: b.Slice(x, [-1], [-(2**62)], [0], [-1]), "slices"),
        (lambda b, x: x - b.Gather(x, 0), "slices"),
        (lambda b, x: b.Reshape(b.Concat(x, x, axis=0), [-1, 8]), "concatenates"),
        (lambda b, x: b.Reshape(b.Transpose(x), [-1, 4]), "reshapes"),
        (lambda b, x: b.Reshape(b.Tile(x, [2, 1]), [-1, 8]), "reshapes"),
        (lambda b, x: b.Pad(x, [1, 0, 0, 0]), "no multiple"),
        (lambda b, x: b.Reshape(x, [-1]), "no axis with one entry"),
    ],
)
def test_rows_that_meet_are_refused_with_the_reason(layers, reason, batch):
    assert reason in verdict(layers, batch)
