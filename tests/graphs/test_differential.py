"""Random graphs on the device, on the host and in onnxruntime. LAHAR_GRAPHS sets how many."""

import math
import os

import numpy as np
import pytest

from benchmarks.drafting import Draft
from tests.answers import assert_agrees, normal

GRAPHS = int(os.environ.get("LAHAR_GRAPHS", 30))


class RandomGraph:
    """Its values have shapes of fixed sizes and the free sizes "n" and "m"."""

    def __init__(self, seed):
        self.random, self.d = np.random.default_rng(seed), Draft(opset=18)
        self.declared = ("n", self.pick([1, 3, 8, 20]), "m", self.pick([1, 4, 5, 32]))
        self.values = [(self.d.input("x", "float32", self.declared), self.declared)]
        while len(self.values) < 14:
            x, shape = self.pick(self.values[-3:] if self.random.random() < 0.8 else self.values)
            grow = self.pick([getattr(self, name) for name in dir(self) if name.startswith("grow_")])
            if made := grow(x, shape, int(self.random.integers(len(shape)))):
                self.values.append((made[0], tuple(made[1])))
        self.model = self.d.model(y=self.values[-1][0], z=self.values[-2][0], w=self.pick(self.values)[0])

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def new_size(self):
        """Returns a label for a free size of the next value, which no other size is known to equal."""
        return f"size {len(self.values)}"

    def feeds(self, **sizes):
        return {"x": normal(*(sizes.get(size, size) for size in self.declared))}

    def grow_function(self, x, shape, axis):
        return getattr(self.d, self.pick(["Relu", "Tanh", "Neg", "Sigmoid", "Abs", "Erf"]))(x), shape

    def grow_pair(self, x, shape, axis):
        fitting = [
            other
            for other, sizes in self.values
            if len(sizes) <= len(shape) and all(a in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False))
        ]
        weights = normal(*(size if isinstance(size, int) else 1 for size in shape[axis:]))
        return getattr(self.d, self.pick(["Add", "Sub", "Mul", "Max"]))(x, self.pick([*fitting, weights])), shape

    def grow_transpose(self, x, shape, axis):
        order = self.random.permutation(len(shape)).tolist()
        return self.d.Transpose(x, perm=order), [shape[i] for i in order]

    def grow_reshape(self, x, shape, axis):
        tail = shape[axis:]
        if all(isinstance(size, int) for size in tail) and axis < 3:
            first = self.pick([n for n in (1, 2, 3, 4, 8) if math.prod(tail) % n == 0])
            return self.d.Reshape(x, [0] * axis + [first, -1]), (*shape[:axis], first, math.prod(tail) // first)
        return self.d.Reshape(x, [0] * axis + [-1]), (*shape[:axis], self.new_size())

    def grow_slice(self, x, shape, axis):
        start, end, step = self.pick([(0, 99999, 2), (-1, -99999, -1), (-2, 99999, 1), (-1, -99999, -3)])
        size = len(range(shape[axis])[start:end:step]) if isinstance(shape[axis], int) else self.new_size()
        return self.d.Slice(x, [start], [end], [axis], [step]), (*shape[:axis], size, *shape[axis + 1 :])

    def grow_concat(self, x, shape, axis):
        other = self.pick([other for other, sizes in self.values if sizes == shape])
        size = 2 * shape[axis] if isinstance(shape[axis], int) else self.new_size()
        return self.d.Concat(x, other, axis=axis), (*shape[:axis], size, *shape[axis + 1 :])

    def grow_pad(self, x, shape, axis):
        before, after = self.pick([(1, 0), (4, 4), (0, 3), (8, 1)])
        size = before + shape[axis] + after if isinstance(shape[axis], int) else self.new_size()
        return self.d.Pad(x, [before, after], 0.5, [axis]), (*shape[:axis], size, *shape[axis + 1 :])

    def grow_gather(self, x, shape, axis):
        return self.d.Gather(x, [-1, 0, 0], axis=axis), (*shape[:axis], 3, *shape[axis + 1 :])

    def grow_reduction(self, x, shape, axis):
        axes = {axis, int(self.random.integers(len(shape)))}
        reduced = getattr(self.d, self.pick(["ReduceMean", "ReduceMax", "ReduceMin"]))(x, sorted(axes))
        if self.random.random() < 0.5:
            return self.d.Sub(x, reduced), shape
        return reduced, [1 if i in axes else size for i, size in enumerate(shape)]

    def grow_softmax(self, x, shape, axis):
        return self.d.Softmax(x, axis=axis), shape

    def grow_product(self, x, shape, axis):
        if isinstance(shape[-1], int) and shape[-1] < 200:
            columns = self.pick([2, 8, 19, 48])
            return self.d.MatMul(x, normal(shape[-1], columns) / np.float32(shape[-1] ** 0.5)), (*shape[:-1], columns)
        if len(shape) > 1 and shape[-2] in ("n", "m", 1, 3, 8):
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            return self.d.MatMul(x, self.d.Transpose(x, perm=order)), (*shape[:-1], shape[-2])
        return None

    def grow_window(self, x, shape, axis):
        if len(shape) != 4 or not isinstance(shape[1], int):
            return None
        same = {"kernel_shape": [3, 3], "pads": [1] * 4}
        if axis < 2:
            return getattr(self.d, ["MaxPool", "AveragePool"][axis])(x, **same), shape
        group, outputs = (shape[1], shape[1]) if axis == 2 else (1, self.pick([5, 16]))
        filters = normal(outputs, shape[1] // group, 3, 3) / np.float32(3 * (shape[1] // group) ** 0.5)
        return self.d.Conv(x, filters, group=group, **same), (shape[0], outputs, *shape[2:])


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 6)) for n in range(GRAPHS)])
def test_a_random_graph_agrees_with_onnxruntime_as_its_shapes_change(load, seed):
    graph = RandomGraph(seed)
    runner = load(graph.model)
    for n, m in [(1, 1), (2, 9), (3, 16)] if seed % 2 else [(3, 7), (1, 12), (2, 1)]:
        assert_agrees(runner, graph.model, graph.feeds(n=n, m=m), 1e-4)
