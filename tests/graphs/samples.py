"""Small graphs that many tests use."""

import numpy as np

import lahar


def graph_of(function, **shapes):
    """`function` takes the builder and the inputs, and gives `y` or a dict. A shape may begin with a type."""
    b = lahar.GraphBuilder()
    inputs = [
        b.input(name, shape[0], shape[1:]) if shape and isinstance(shape[0], type) else b.input(name, "float32", shape)
        for name, shape in shapes.items()
    ]
    outputs = function(b, *inputs)
    return b.build(outputs if isinstance(outputs, dict) else {"y": outputs})


def computed(load, function, **feeds):
    """What `function` gives for these arrays, with every axis free."""
    feeds = {name: np.float32(x) if isinstance(x, list) else x for name, x in feeds.items()}
    shapes = {name: (x.dtype.type, *[None] * x.ndim) for name, x in feeds.items()}
    outputs = load(graph_of(function, **shapes)).run(feeds)
    return outputs["y"] if list(outputs) == ["y"] else outputs


def scaling(width=None):
    """y = 2x."""
    return graph_of(lambda b, x: 2 * x, x=("batch", width))


def rotation(width, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0].astype(np.float32)


def chain(length, width):
    """`length` products that cannot fuse, and the one matrix that they come to."""
    matrix = rotation(width)

    def layers(b, x):
        weights = b.constant(matrix)
        for number in range(length):
            x = b.MatMul(x, weights, name=f"h{number}")
        return x

    return graph_of(layers, x=("batch", width)), np.linalg.matrix_power(matrix.astype(float), length).astype(np.float32)
